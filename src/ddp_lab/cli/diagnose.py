"""ddp-lab diagnose: the findings, from a run folder or from whatever a job left without the lab."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from ddp_lab.analysis.diagnosis import gaps
from ddp_lab.analysis.diagnosis.coverage import coverage
from ddp_lab.analysis.diagnosis.rules import diagnose
from ddp_lab.analysis.plain_text import printable
from ddp_lab.analysis.sources.files import STANDARD_INPUT, Found, holds_runs, read_paths
from ddp_lab.analysis.sources.findings import diagnose_attempts
from ddp_lab.analysis.sources.join import by_attempt
from ddp_lab.analysis.sources.snapshot import save_snapshot
from ddp_lab.analysis.sources.stacks import reading_of
from ddp_lab.cli.display import Display
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.core.runs.attempts import of_command
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.files import to_json
from ddp_lab.core.runs.folder import find_runs
from ddp_lab.core.runs.mirror import run_id_of
from ddp_lab.core.runs.records import Coverage
from ddp_lab.core.runs.sketches import is_verification
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.live.look import look

_NO_VERDICT = 3
_SILENT = ("non_finite", "replicas", "duplicate_data", "stragglers", "gradient_sync")
_ONLY_FAILURES = Coverage(["crashes", "hangs"], dict.fromkeys(_SILENT, "needs `ddp-lab watch`"))


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-lab diagnose", description="Say what went wrong in a job, whether or not it ran under the lab."
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="logs, flight-recorder dumps and folders of them, or - for standard input; or a run folder, "
        "and without a shared file system each node's",
    )
    parser.add_argument("--pid", type=int, help="look at a running job, by its launcher or any of its ranks")
    parser.add_argument(
        "--save", type=Path, metavar="DIR", help="with --pid: save this node's stacks, to be read later"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    options = parser.parse_intermixed_args(arguments)
    paths, as_json = options.paths, options.format == "json"
    if options.save and (options.pid is None or paths):
        parser.error("--save takes --pid and no path")
    if options.save:
        Display().line(f"Saved {save_snapshot(look(options.pid), options.save)}")
        return 0
    if runs := list(filter(holds_runs, paths)):
        if others := [path for path in paths if path not in runs] + ["--pid"] * (options.pid is not None):
            raise InvalidInput(f"{runs[0]} holds a run of the lab, which is read alone. Leave out {others[0]}.")
        return _of_run(paths, as_json)
    if not paths and options.pid is None:
        if os.isatty(0):
            parser.error("give a log, a folder of logs and dumps, a run folder, or --pid")
        paths = [STANDARD_INPUT]
    found = read_paths(paths)
    if options.pid is not None:
        found.stacks.insert(0, reading_of([look(options.pid)]))
    return _without_the_lab(found, as_json)


def _without_the_lab(found: Found, as_json: bool) -> int:
    attempts = by_attempt(found.logs, found.dumps, found.stacks)
    scrub = Secrets(os.environ).scrub
    diagnoses = diagnose_attempts(attempts, scrub)
    findings = [finding for each in diagnoses for finding in each.findings]
    notes = [*(note for readings in attempts for reading in readings for note in reading.notes), *found.notes]
    notes = [printable(scrub(note)) for note in dict.fromkeys(notes)]
    is_inconclusive = bool(found.stacks) and not any(reading.ranks for reading in found.stacks)
    if as_json:
        covered = None if is_inconclusive else _ONLY_FAILURES
        common = {"findings": findings, "unrecorded_ranks": [], "coverage": covered}
        print(to_json({**common, "attempts": diagnoses, "notes": notes}, indent=2))
    else:
        for each in diagnoses:
            display = Display()  # which shows a finding in full only once
            if len(diagnoses) > 1:
                display.line(f"In {each.name}:", "bold")
            if each.findings or not is_inconclusive:
                display.diagnosis(each.findings, unrecorded=[], has_ended=True)
            else:
                display.line("No verdict: no rank's stack could be read.", "yellow")
        if not findings and not is_inconclusive:
            Display().coverage(_ONLY_FAILURES)
        for note in notes:
            Display().line(f"note: {note}")
    return 1 if gaps.has_error(findings) else _NO_VERDICT if is_inconclusive else 0


def _of_run(paths: Sequence[str], as_json: bool) -> int:
    first, *others = folders = find_runs(paths, marks=("job.json", "journal"))
    if others and not all(run_id_of(folder) and run_id_of(folder) == run_id_of(first) for folder in others):
        given = " ".join(paths)
        raise InvalidInput(f"{given} holds {len(folders)} runs. Give one of them, such as {first.path}.")
    attempts = of_command(first)
    evidence = read_evidence(attempts[-1] if attempts else first, others=others)
    result = next(filter(None, (folder.read_result() for folder in folders)), None)
    lost = gaps.lost_journals(evidence)
    # The job's own conclusion had at least as much to go on, unless other nodes' folders have been added since.
    # It also speaks for a command's earlier jobs, and for a comparison with a reference.
    knows_more = lost or attempts[1:] or is_verification(first)
    findings = result.findings if result and knows_more and not others else diagnose(evidence)
    if not gaps.has_error(findings) and (failure := gaps.unexplained_failure(evidence, result)):
        findings = [failure, *findings]
    unrecorded = [rank.rank for rank in evidence.ranks if not rank.is_recorded]
    is_inconclusive = bool(lost) and result is None and evidence.ending is not None
    covered = coverage(evidence)
    undecided = result.checks[0] if result and result.status == "inconclusive" else None  # verify's own check
    if as_json:
        print(to_json({"findings": findings, "unrecorded_ranks": unrecorded, "coverage": covered}, indent=2))
    elif is_inconclusive and not findings:
        Display().line(f"No verdict: the journal of {ranks_phrase(lost)} is missing or incomplete.", "yellow")
    else:
        Display().diagnosis(findings, unrecorded, has_ended=evidence.ending is not None)
        Display().coverage(covered)
        if undecided:
            Display().check(undecided)
    return _NO_VERDICT if undecided else 1 if gaps.has_error(findings) else _NO_VERDICT if is_inconclusive else 0
