"""crash: the rank that failed by itself, as opposed to those that then lost it."""

import re
import signal

from ddp_lab.analysis.diagnosis.cures import cure
from ddp_lab.analysis.diagnosis.wait_graph import WaitGraph
from ddp_lab.analysis.diagnosis.wording import at_line, at_step, fold, singled_out, subject
from ddp_lab.core import frames
from ddp_lab.core.runs.events import StepEnd
from ddp_lab.core.runs.evidence import RankEvidence
from ddp_lab.core.runs.records import Exit, Finding

OUT_OF_MEMORY = re.compile(
    r"^(OutOfMemoryError|MemoryError|_?ArrayMemoryError)|can't allocate memory|CUDA (error: )?out of memory"
)
_LESS_MEMORY = "Lower the batch size or the sequence length and raise the accumulation, or use a shorter precision."


def crash(graph: WaitGraph, *, aborts_explained: bool = False) -> Finding | None:
    """With `aborts_explained`, a mismatch is known, on which gloo aborts a rank."""
    dead = [
        rank
        for rank in graph.ranks
        if _has_failed(graph, rank)
        and not graph.is_victim(rank)
        and not (aborts_explained and rank.exit and rank.exit.code == -signal.SIGABRT)
    ]
    return first_death(graph, dead)


def first_death(graph: WaitGraph, dead: list[RankEvidence]) -> Finding | None:
    if not dead:
        return None
    first = min(dead, key=lambda rank: rank.crash.time if rank.crash else rank.died_at or 0.0)
    alike = {rank.rank for rank in dead if _manner(rank) == _manner(first)}
    ranks = singled_out(list(alike), len(graph.ranks))
    step = first.crash.step if first.crash else first.step
    where, what, advice, cause, details = _from_exception(first) if first.crash else _from_exit(first)
    others = {rank.rank: "then lost the connection or timed out" for rank in graph.victims if rank.rank not in alike}
    others |= {rank.rank: f"also failed: {_manner(rank)[0]}" for rank in dead if rank.rank not in alike}
    message = f"{subject(ranks) if ranks else 'Every rank'} {what[0]}{at_step(step)}{at_line(where)}{what[1]}"
    return Finding(
        "crash",
        "error",
        message,
        advice,
        ranks,
        step=step,
        where=where,
        cause=cause,
        evidence=[*details, *fold(others)],
    )


def spawner_crash(graph: WaitGraph) -> Finding | None:
    """The script's own launching process failed, and none of its ranks explains why."""
    for spawner in graph.evidence.spawners:
        if spawner.died_at is not None:
            where, what, advice, cause, details = _from_exception(spawner) if spawner.crash else _from_exit(spawner)
            message = f"The process that spawned the ranks {what[0]}{at_line(where)}{what[1]}"
            return Finding("crash", "error", message, advice, where=where, cause=cause, evidence=details)
    return None


def _has_failed(graph: WaitGraph, rank: RankEvidence) -> bool:
    # An exception on its way through a `finally` counts once the rank is missed.
    return rank.died_at is not None or (
        rank.crash is not None and any(rank.rank in wait.absent for wait in graph.waits.values())
    )


def _manner(rank: RankEvidence) -> tuple[str, str | None]:
    if rank.crash:
        return rank.crash.error.partition(":")[0], rank.crash.where
    return _exit_phrase(rank.exit) if rank.exit else "exited", None


_Account = tuple[str | None, tuple[str, str], str, str | None, list[str]]  # where, wording, advice, cause, evidence


def _from_exception(rank: RankEvidence) -> _Account:
    assert rank.crash is not None
    error, where = rank.crash.error, rank.crash.where
    headline, traceback = error.splitlines()[0][:300], rank.crash.traceback.rstrip().splitlines()
    if OUT_OF_MEMORY.search(error):
        return where, ("ran out of memory", f": {headline}"), _LESS_MEMORY, "out_of_memory", traceback
    advice = cure(error) or f"Mend the error above. {_output_of(rank)} may say more."
    if "EADDRINUSE" in error and rank.is_joining:
        advice = "Another process has that port. Give this job a free one."
    return where, ("failed", f": {headline}"), advice, "exception", traceback


def _from_exit(rank: RankEvidence) -> _Account:
    assert rank.exit is not None
    stack = frames.parse_dump(rank.journal.stack) if "Fatal Python error" in rank.journal.stack else []
    where = frames.nearest_line((file, line) for file, line, _ in stack)
    details = frames.describe_stack(stack)
    if last := rank.journal.last(StepEnd):
        details.append(f"it had {last.memory_mib:,.0f} MiB resident after step {last.step}")
    if rank.exit.out_of_memory:
        return where, ("ran out of memory", ": the kernel killed it."), _LESS_MEMORY, "out_of_memory", details
    advice = f"{_output_of(rank)} may say why."
    if rank.exit.code == -signal.SIGKILL:
        advice = "Find who sent it: the scheduler's log and `dmesg` on that host are the places to look."
    return where, (_exit_phrase(rank.exit), "."), advice, "signal" if rank.exit.code < 0 else "exit", details


def _exit_phrase(exit: Exit) -> str:
    if exit.is_guess:
        return "was killed by a signal"
    if (code := exit.code) >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"


def _output_of(rank: RankEvidence) -> str:
    return f"The end of log_rank{rank.rank}.txt" if rank.has_log else f"The end of rank {rank.rank}'s output"
