"""ddp-lab diagnose: the findings, from the run folder alone."""

import argparse
from collections.abc import Sequence

from ddp_lab.analysis.diagnosis import gaps
from ddp_lab.analysis.diagnosis.rules import diagnose
from ddp_lab.cli.display import Display
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.core.runs.attempts import of_command
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.files import to_json
from ddp_lab.core.runs.folder import find_runs
from ddp_lab.core.runs.mirror import run_id_of

_NO_VERDICT = 3


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-lab diagnose", description="Say what went wrong in a run, also while it runs."
    )
    parser.add_argument("folders", nargs="+", metavar="RUN_DIR", help="without a shared file system, each node's")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    options = parser.parse_intermixed_args(arguments)
    first, *others = folders = find_runs(options.folders, marks=("job.json", "journal"))
    if others and not all(run_id_of(folder) and run_id_of(folder) == run_id_of(first) for folder in others):
        given = " ".join(options.folders)
        raise InvalidInput(f"{given} holds {len(folders)} runs. Give one of them, such as {first.path}.")
    attempts = of_command(first)
    evidence = read_evidence(attempts[-1] if attempts else first, others=others)
    result = next(filter(None, (folder.read_result() for folder in folders)), None)
    lost = gaps.lost_journals(evidence)
    # The job's own conclusion had at least as much to go on, unless other nodes' folders have been added since.
    # It also speaks for a command's earlier jobs.
    findings = result.findings if result and (lost or attempts[1:]) and not others else diagnose(evidence)
    if not gaps.has_error(findings) and (failure := gaps.unexplained_failure(evidence, result)):
        findings = [failure, *findings]
    unrecorded = [rank.rank for rank in evidence.ranks if not rank.is_recorded]
    is_inconclusive = bool(lost) and result is None and evidence.ending is not None
    if options.format == "json":
        print(to_json({"findings": findings, "unrecorded_ranks": unrecorded}, indent=2))
    elif is_inconclusive and not findings:
        Display().line(f"No verdict: the journal of {ranks_phrase(lost)} is missing or incomplete.", "yellow")
    else:
        Display().diagnosis(findings, unrecorded, has_ended=evidence.ending is not None)
    return 1 if gaps.has_error(findings) else _NO_VERDICT if is_inconclusive else 0
