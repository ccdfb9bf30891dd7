"""Errors that are known, while the rank that caused them is not."""

import re

from ddp_lab.analysis.diagnosis.deaths import OUT_OF_MEMORY
from ddp_lab.analysis.diagnosis.wording import at_line
from ddp_lab.core.runs.evidence import Evidence
from ddp_lab.core.runs.records import Finding

# The rank that notices one of these need not be the one that differs.
DISAGREEMENT = re.compile(
    r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives|DDP expects same model"
    r"|appears not to match (sizes|strides) of the same param"
)


def unplaced(evidence: Evidence) -> Finding | None:
    if not evidence.unplaced:
        return None
    first = min(evidence.unplaced, key=lambda crash: crash.time)
    headline, details = first.error.partition("\n")[0][:300], first.traceback.rstrip().splitlines()
    if DISAGREEMENT.search(first.error):
        message = f"The ranks disagreed on a collective, and the one that noticed need not be the odd one: {headline}"
        advice = "Build the same model, and call the same collectives with equal shapes, on every rank."
        return Finding("collective_mismatch", "error", message, advice, where=first.where, evidence=details)
    message = f"A process whose rank is not known failed{at_line(first.where)}: {headline}"
    cause = "out_of_memory" if OUT_OF_MEMORY.search(first.error) else "exception"
    return Finding("crash", "error", message, "Mend the error above.", where=first.where, cause=cause, evidence=details)
