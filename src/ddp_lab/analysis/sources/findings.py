"""The rules' findings on a job that ran without the lab, with the lines that show them, and no more than those show."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ddp_lab.analysis.diagnosis.rules import assess
from ddp_lab.analysis.diagnosis.wording import at_line, fold
from ddp_lab.analysis.plain_text import printable
from ddp_lab.analysis.sources.join import join
from ddp_lab.analysis.sources.reading import UNNAMED, Reading
from ddp_lab.core.runs.events import Crash, Issue
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.records import Finding

_MOST_CITED, _MOST_CHARACTERS = 3, 600
_WATCH = "run the job under `ddp-lab watch -- COMMAND`"
_NO_LINE = (
    f"To learn the line that it stands at, run `ddp-lab diagnose --pid PID` while the job hangs, or {_WATCH}. "
    "If it was only busy, raise init_process_group's timeout."
)
_NEXT_TIME = {
    "watch": f"To learn the rank next time, {_WATCH}.",
    "nccl": "To learn the rank, give the flight recorder's dumps too: they are in ~/.cache/torch/ on each node, unless "
    f"TORCH_FR_DUMP_TEMP_FILE names another place. If there are none, {_WATCH}.",
    "unmarked": f"To learn the rank next time, mark each line with it (torchrun --tee 3, srun --label, mpirun "
    f"--tag-output), or {_WATCH}.",
    "output": f"To learn the rank next time, give the output of every node and rank, or {_WATCH}.",
}
# The rules speak of steps, phases, journals and the lab's settings. Such a job has none.
_LAB_WORDS = {
    r" at step -1|step -1, |, in phase 'setup'": "",
    r": no journal$": ": nothing is known",
    r" If it was only busy, raise hang_timeout_s.*": " If it was only busy, raise init_process_group's timeout.",
    r" With checkpoint_every, it can resume where it was\.": " If it hung, `ddp-lab diagnose --pid` shows where.",
    r" hang_timeout_s stops such a job\.": "",
    r"the journals do not show": "the evidence does not show",
}


@dataclass(frozen=True)
class Diagnosis:
    name: str
    findings: list[Finding]


def diagnose_attempts(attempts: Sequence[Sequence[Reading]], scrub: Callable[[str], str]) -> list[Diagnosis]:
    """`scrub` hides the secrets in a text."""

    def is_unexplained(each: Diagnosis) -> bool:
        return not any(finding.ranks or finding.cause or finding.where for finding in each.findings)

    diagnoses = []
    # A restart often fails over what the attempt before it left behind. So of one log's, those with a cause go first.
    for _, of_a_log in itertools.groupby(attempts, key=lambda readings: readings[-1].name.partition(", attempt ")[0]):
        own = (
            Diagnosis(printable(scrub(" and ".join(r.name for r in each))), _findings_of(each, scrub))
            for each in of_a_log
        )
        diagnoses += sorted(own, key=is_unexplained)
    return diagnoses


def _findings_of(readings: Sequence[Reading], scrub: Callable[[str], str]) -> list[Finding]:
    evidence = join(readings)
    # Before the rules cut an error short or into lines, after which a secret in it might not be recognised.
    for crashes in (evidence.unplaced, *(rank.journal.all(Crash) for rank in evidence.ranks if not _is_victim(rank))):
        crashes[:] = [crash._replace(error=scrub(crash.error), traceback=scrub(crash.traceback)) for crash in crashes]
    findings = [finding for finding in assess(evidence)[0] if _holds(finding, evidence)]
    if not any(finding.severity == "error" for finding in findings) and (failure := _unexplained(evidence, readings)):
        findings.insert(0, failure)
    # The dumps tell of the collectives in the log's place. Where one is missing, the log may know more.
    is_partial = len(readings) > 1 and len(readings[0].ranks) < len(evidence.ranks) and readings[-1].ending
    if is_partial and not any(finding.ranks or finding.cause for finding in findings):
        alone = _findings_of(readings[-1:], scrub)
        if alone and alone[0].ranks:
            return alone
    if findings:
        findings[0] = _with_sources(findings[0], readings, evidence)
    return [_reworded(finding, scrub) for finding in findings]


def _is_victim(rank: RankEvidence) -> bool:
    return any(issue.group == UNNAMED for issue in rank.journal.all(Issue)[-2:])


def _is_from_a_log(evidence: Evidence) -> bool:
    return evidence.ending is not None and evidence.ending.launcher_error is not None


def _holds(finding: Finding, evidence: Evidence) -> bool:
    """With whole journals, the first rank that a collective failed is blamed when nobody else can be. Not here."""
    if finding.kind == "stall" and not finding.ranks and not finding.where and _is_from_a_log(evidence):
        return False
    if finding.kind != "crash" or finding.cause in (None, "scheduler") or (evidence.unplaced and not finding.ranks):
        return True
    blamed = [evidence.ranks[rank] for rank in finding.ranks] or evidence.ranks
    return not all(map(_is_victim, blamed))


def _unexplained(evidence: Evidence, readings: Sequence[Reading]) -> Finding | None:
    if evidence.ending is None or evidence.ending.reason == "finished":
        return None
    victims = [rank.crash for rank in evidence.ranks if _is_victim(rank) and rank.crash]
    details = fold({rank.rank: _fate(rank) for rank in evidence.ranks}) if victims or len(evidence.ranks) > 1 else []
    details = [*filter(None, [evidence.ending.launcher_error]), *details]
    if (errors := [*victims, *(each for reading in readings for each in reading.unplaced_victims)]) and all(
        "in init_process_group" in crash.traceback for crash in errors
    ):
        kind, message = "rendezvous_failure", "The process group never formed, and it is not known who did not arrive."
    elif evidence.ending.reason == "hung":
        kind, message = "stall", "The job hung in a collective, and the evidence does not single out a rank."
    elif errors:
        kind, message = "unexplained_failure", "Ranks lost their connection, and it is not known which one went first."
    else:
        kind, message = "unexplained_failure", "The job failed or was stopped, and its output does not show why."
    return Finding(kind, "error", message, evidence=details)


def _fate(rank: RankEvidence) -> str:
    if rank.crash:
        work = re.search(r"\(SeqNum=\d+, OpType=\w+(, NumelIn=\d+)?", rank.crash.error)
        return f"failed in a collective{f' {work[0]})' if work else ''}{at_line(rank.crash.where)}"
    if rank.exit and rank.exit.code:
        end = f"signal {-rank.exit.code}" if rank.exit.code < 0 else f"status {rank.exit.code}"
        return f"no error bears its rank; it ended with {end}"
    return "no error bears its rank"


def _with_sources(finding: Finding, readings: Sequence[Reading], evidence: Evidence) -> Finding:
    victims = sorted((rank for rank in evidence.ranks if _is_victim(rank)), key=lambda rank: rank.died_at or 0.0)
    everyone = evidence.ranks[:1] if finding.kind == "crash" and finding.cause != "scheduler" else []
    shown = finding.ranks[:_MOST_CITED] or [rank.rank for rank in everyone if not evidence.unplaced]
    shown += [rank.rank for rank in victims[:1] if finding.kind != "crash" or not finding.cause]
    cited = [f"rank {rank} in {each.citations[rank]}" for rank in shown for each in readings if rank in each.citations]
    remarks = [remark for each in readings for remark in each.remarks]
    if evidence.unplaced and finding.kind == "crash" and evidence.ending and evidence.ending.launcher_error:
        remarks.append(f"the first end that the launcher saw: {evidence.ending.launcher_error}")
    finding = replace(
        finding,
        hosts=finding.hosts or [host for each in readings for host in each.hosts],
        evidence=list(dict.fromkeys([*cited, *remarks])) + finding.evidence,
    )
    if finding.kind == "stall" and finding.ranks and finding.where is None:
        return replace(finding, advice=_NO_LINE)
    is_told = finding.message.startswith(("Every rank", "No rank", "There is no record"))
    if finding.ranks or is_told or finding.cause == "scheduler" or finding.severity != "error":
        return finding
    return replace(finding, advice=f"{finding.advice} {_NEXT_TIME[_lacking(finding, readings, evidence)]}".lstrip())


def _lacking(finding: Finding, readings: Sequence[Reading], evidence: Evidence) -> str:
    errors = [rank.crash.error for rank in evidence.ranks if rank.crash]
    if finding.kind == "crash" or any(each.unplaced_victims for each in readings):
        return "unmarked"
    if len(readings) == 1 and any("NCCL" in error for error in errors):
        return "nccl"
    return "output" if finding.kind == "unexplained_failure" else "watch"


def _reworded(finding: Finding, scrub: Callable[[str], str]) -> Finding:
    def clean(text: str) -> str:
        text = scrub(text)
        return printable(text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}...")

    def reword(text: str) -> str:
        for pattern, plain in _LAB_WORDS.items():
            text = re.sub(pattern, plain, text)
        return clean(text)

    return replace(
        finding,
        message=reword(finding.message),
        advice=reword(finding.advice),
        hosts=list(map(clean, finding.hosts)),
        step=None if finding.step == -1 else finding.step,
        where=finding.where and clean(finding.where),
        evidence=list(map(reword, finding.evidence)),
    )
