"""ddp-lab diagnose: the findings, from the run folder alone."""

import argparse
from collections.abc import Sequence

from ddp_lab.cli.display import Display
from ddp_lab.diagnosis.rules import diagnose
from ddp_lab.errors import InvalidInput
from ddp_lab.runs.evidence import read_evidence
from ddp_lab.runs.files import to_json
from ddp_lab.runs.folder import find_runs


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-lab diagnose", description="Say what went wrong in a run, also while it runs."
    )
    parser.add_argument("folder", metavar="RUN_DIR")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    options = parser.parse_args(arguments)
    folders = find_runs([options.folder], marks=("job.json", "journal"))
    if len(folders) > 1:
        raise InvalidInput(f"{options.folder} holds {len(folders)} runs. Give one of them, such as {folders[0].path}.")
    evidence = read_evidence(folders[0])
    findings = diagnose(evidence)
    unrecorded = [rank.rank for rank in evidence.ranks if not rank.is_recorded]
    if options.format == "json":
        print(to_json({"findings": findings, "unrecorded_ranks": unrecorded}, indent=2))
    else:
        Display().diagnosis(findings, unrecorded, has_ended=evidence.ending is not None)
    return int(any(finding.severity == "error" for finding in findings))
