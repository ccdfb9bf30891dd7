"""What the restarts of a job cost, from its failed attempts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ddp_lab.core.phrases import counted
from ddp_lab.core.runs.attempts import Beginning, read_beginning
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Result


def with_lost_work(result: Result, folder: RunFolder, attempts: Sequence[RunFolder]) -> Result:
    """`result` is the last attempt's, whose files are in `folder` itself."""
    beginnings = [read_beginning(attempt) for attempt in (*attempts, folder)]
    rows = [
        {"attempt": index + 1, **_cause(attempt), **_loss(attempt, index, beginnings)}
        for index, attempt in enumerate(attempts)
    ]
    metrics: dict[str, float] = {"restarts": len(attempts)}
    for name in ("steps_lost", "seconds_lost"):
        if known := [row[name] for row in rows if row[name] is not None]:
            metrics[name] = round(sum(known), 2)
    note = f"The job had {counted(len(attempts), 'restart')}; attempts/ has what failed."
    if "steps_lost" in metrics:
        note += f" That lost {counted(int(metrics['steps_lost']), 'step')} and {metrics['seconds_lost']:g} s."
    return replace(
        result, metrics=result.metrics | metrics, tables=result.tables | {"restarts": rows}, notes=[*result.notes, note]
    )


def _cause(attempt: RunFolder) -> dict[str, Any]:
    result = attempt.read_result()
    finding = result.findings[0] if result and result.findings else None
    return {"cause": finding and finding.kind, "ranks": ", ".join(map(str, finding.ranks if finding else ())) or None}


def _loss(attempt: RunFolder, index: int, beginnings: Sequence[Beginning | None]) -> dict[str, Any]:
    own, following = beginnings[index], next(filter(None, beginnings[index + 1 :]), None)
    if following is None:  # the job never trained again, or has no loop of the lab's
        return dict.fromkeys(("resumed_at_step", "steps_lost", "seconds_lost"))
    if own is None:  # it died before its first step, in time that the attempt before it has counted
        ending = attempt.read_ending()
        steps, seconds = 0, ending.wall_s if ending and not any(beginnings[:index]) else 0.0
    else:
        last_steps = [attempt.rank(rank).last_step() for rank in attempt.ranks_with_steps()]
        done = min((own.step if last is None else last + 1 for last in last_steps), default=own.step)
        steps, seconds = max(0, done - following.step), following.time - max(own.time, following.saved_at or 0.0)
    return {"resumed_at_step": following.step, "steps_lost": steps, "seconds_lost": round(max(0.0, seconds), 2)}
