"""straggler: a rank that the others keep waiting for, and why.

The time in a backward pass cannot name one, since the others wait inside theirs. What counts is when
each rank reaches a collective, measured on its own device from the last moment that all passed
together. So neither the hosts' clocks nor a host that runs ahead of its GPU matter.

Where the model is split, ranks meet at every layer or stage. There the time that a rank did not wait counts too.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ddp_lab.analysis.diagnosis.wait_graph import is_stage
from ddp_lab.analysis.diagnosis.wording import subject
from ddp_lab.core.phrases import number
from ddp_lab.core.runs.events import Done, Issue, StepEnd
from ddp_lab.core.runs.evidence import Evidence
from ddp_lab.core.runs.records import Finding

LEAST_STEPS = 4
_LEAST_MS = 3.0
_LEAST_SHARE = 0.2  # of the step's time
_HEAVIER = 1.3
_MOSTLY = 0.75
_LEAST_LOST_MS = 1000.0  # in a stretch that is short beside the job
_CAUSES = {
    "garbage_collection": (
        "garbage-collection pauses",
        "Call gc.freeze() after set-up, or disable the collector and collect on all ranks at the same step.",
    ),
    "input": ("slow input", "Give its loader more workers, and check the storage and the rows that it reads."),
    "heavier_batch": (
        "a heavier batch",
        "Balance the batches between ranks by their size, for example by grouping rows by length.",
    ),
    "between_steps": (
        "work between steps",
        "Move what only this rank does after an update, such as logging, out of the loop.",
    ),
    "compute": ("slower compute", "Check that rank's device and host for throttling and for other load."),
}
_SLOW_STAGE = (
    "a pipeline stage that computes longer than the others",
    "Move layers from that stage to the others. If the stages have equal work, check that rank's device and host.",
)


@dataclass(frozen=True)
class _Lag:
    """One rank in one step, beside the typical rank."""

    own: StepEnd
    typical: StepEnd
    late_ms: float

    @property
    def is_late(self) -> bool:
        # Time spent waiting for a core is the machine's noise, and no trait of the rank.
        noise_ms, time_ms = self.own.cpu_wait_ms, self.own.time_ms
        if self.own.busy_cpu_wait_ms is not None and self.typical.busy_cpu_wait_ms is not None:
            # Their own work is compared, and a wait for a core lengthens the typical rank's too.
            noise_ms = max(0.0, self.own.busy_cpu_wait_ms - self.typical.busy_cpu_wait_ms)
        elif self.is_like_typical and self.own.input_elements >= _HEAVIER * self.typical.input_elements > 0:
            # More work also waits longer for a core, so compare the time that the two had on one.
            noise_ms, time_ms = max(0.0, self.excess(lambda step: step.cpu_wait_ms)), time_ms - noise_ms
        return self.late_ms - noise_ms >= max(_LEAST_MS, _LEAST_SHARE * time_ms)

    @property
    def is_like_typical(self) -> bool:
        """The two run the same layers, so their amounts of data can be compared."""
        return self.own.stage == self.typical.stage

    @property
    def follows_from_batch(self) -> bool:
        """Its batch is large enough for half the delay, if the work grows with the square of that, as attention's."""
        if not (self.is_like_typical and self.typical.input_elements):
            return False
        usual_ms, ratio = _busy_ms(self.own) - self.late_ms, self.own.input_elements / self.typical.input_elements
        return usual_ms * (ratio**2 - 1) >= self.late_ms / 2

    def excess(self, measure: Callable[[StepEnd], float]) -> float:
        return measure(self.own) - measure(self.typical)


def straggler(evidence: Evidence) -> Finding | None:
    found = {
        rank: verdict for rank, lags in _lags(evidence).items() if (verdict := _judge(lags) or _judge(_measured(lags)))
    }
    if not found:
        return None
    lost_ms = {rank: sum(lag.late_ms for lag in late) for rank, (_, late, _) in found.items()}
    worst = max(lost_ms, key=lost_ms.__getitem__)
    cause, late, span = found[worst]
    ranks = sorted(rank for rank in found if found[rank][0] == cause and lost_ms[rank] >= lost_ms[worst] / 2)
    words, advice = _CAUSES[cause]
    if cause == "compute" and not late[0].is_like_typical:
        words, advice = _SLOW_STAGE
    elif (
        cause == "compute"
        and all(lag.own.input_elements and lag.typical.input_elements for lag in late)
        and not _has_more_data(late)
    ):
        words += " on the same amount of data"
    return Finding(
        "straggler",
        "warning",
        f"{subject(ranks)} kept the others waiting in {len(late)} of {len(span)} steps, because of {words}. That lost "
        f"{number(lost_ms[worst] / len(late))} ms each time, {number(lost_ms[worst] / 1e3)} s or "
        f"{min(1.0, lost_ms[worst] / sum(lag.own.time_ms for lag in span)):.0%} of those steps' time.",
        advice,
        ranks,
        step=late[0].own.step,
        where=late[0].own.where if cause in ("compute", "heavier_batch") else None,
        cause=cause,
        evidence=[
            f"rank {worst}: {_describe([lag.own for lag in late])}",
            f"a typical rank: {_describe([lag.typical for lag in late])}",
        ],
    )


def _describe(steps: list[StepEnd]) -> str:
    def median(name: str) -> float:
        return statistics.median(getattr(step, name) for step in steps)

    work = f"forward {median('forward_ms'):.1f} ms"
    if all(step.waited_ms is not None for step in steps):  # its forward pass has waits in it
        work = f"own work {statistics.median(map(_busy_ms, steps)):.1f} ms, waiting {median('waited_ms'):.1f} ms"
    times = f"input {median('input_ms'):.1f} ms, {work}, garbage collection {median('gc_ms'):.1f} ms"
    return f"{times}, {elements:,.0f} input elements" if (elements := median("input_elements")) else times


def _busy_ms(step: StepEnd) -> float:
    return step.time_ms - (step.waited_ms or 0.0)


def _lags(evidence: Evidence) -> dict[int, list[_Lag]]:
    ended = [{end.step: end for end in rank.journal.all(StepEnd)} for rank in evidence.ranks]
    arrivals: dict[tuple[int, str, int], list[tuple[float, int]]] = defaultdict(list)
    for rank in evidence.ranks:
        for end in ended[rank.rank].values():
            if end.waited_ms is not None:  # as if all arrived at the step's end without having waited
                arrivals[end.step, "", 0].append((_busy_ms(end), rank.rank))
        # A pipeline's stages wait for each other's sends by design, and end their steps one after another.
        if is_stage(rank):
            continue
        steps = {(i.group, i.seq): i.step for i in rank.journal.all(Issue) if "/" not in i.group}
        for done in rank.journal.all(Done):
            if done.arrival_ms is not None and (step := steps.get((done.group, done.seq))) is not None:
                arrivals[step, done.group, done.seq].append((done.arrival_ms, rank.rank))
    # For each step and rank: its greatest delay, and the rank that it is measured against.
    delays: dict[tuple[int, int], tuple[float, int]] = {}
    for (step, _, _), ranks in arrivals.items():
        ranks.sort()
        typical_ms, typical = ranks[(len(ranks) - 1) // 2]
        for arrival_ms, member in ranks if len(ranks) > 1 else ():
            if arrival_ms - typical_ms >= delays.get((step, member), (0.0,))[0] or (step, member) not in delays:
                delays[step, member] = max(0.0, arrival_ms - typical_ms), typical
    lags = defaultdict(list)
    for (step, member), (late_ms, typical) in sorted(delays.items()):
        if step in ended[member] and step in ended[typical]:
            own, other = ended[member][step], ended[typical][step]
            if own.waited_ms is not None and other.waited_ms is not None:
                # Under HSDP a rank is late for its replicas after it has waited for a straggler in its own shard group.
                # The other's wait can have gone unmeasured, in a synchronisation of its GPU, and then looks like work.
                late_ms = min(late_ms, max(0.0, _busy_ms(own) - _busy_ms(other), late_ms - own.waited_ms))
            lags[member].append(_Lag(own, other, late_ms))
    return lags


def _measured(lags: list[_Lag]) -> list[_Lag]:
    """On a GPU, waits are measured in only some steps."""
    return [lag for lag in lags if lag.own.waited_ms is not None]


def _judge(lags: list[_Lag]) -> tuple[str, list[_Lag], list[_Lag]] | None:
    """The cause, the late steps, and the steps among which those were counted."""
    late = [lag for lag in lags if lag.is_late]
    if len(late) < 2:
        return None
    if span := _steadily_late(lags):
        steady = [lag for lag in span if lag.is_late]
        cause = _cause(steady)
        if _is_beyond_chance(cause, steady, len(span), len(lags)):
            return cause, steady, span
    # Pauses that come now and then count only with their cause measured. A checkpoint has none of these.
    for cause in ("garbage_collection", "input"):
        paused = [lag for lag in late if lag.own.step > 0 and _cause([lag]) == cause]
        if len(paused) >= 4 and sum(lag.late_ms for lag in paused) >= _LEAST_SHARE * sum(
            lag.own.time_ms for lag in lags[1:]
        ):
            return cause, paused, lags
    return None


def _steadily_late(lags: list[_Lag]) -> list[_Lag]:
    """The longest stretch up to the end that begins with a late step and is mostly late."""
    count, start = 0, len(lags)
    for index in reversed(range(len(lags))):
        count += lags[index].is_late
        if lags[index].is_late and count >= _MOSTLY * (len(lags) - index):
            start = index
    return lags[start:]


def _is_beyond_chance(cause: str, late: list[_Lag], span: int, steps: int) -> bool:
    if cause == "heavier_batch":  # among rows of random lengths, any rank draws a few long ones in a row
        always_double = len(late) == steps and all(
            lag.own.input_elements >= 2 * lag.typical.input_elements for lag in late
        )
        return len(late) >= 12 or always_double
    # A shared machine slows one core for a few steps now and then, and a long job meets many such bursts.
    lasts = 3 * span >= steps or sum(lag.late_ms for lag in late) >= _LEAST_LOST_MS
    return lasts and len(late) >= min(8, LEAST_STEPS + 2 * (span - len(late)))


def _has_more_data(late: list[_Lag]) -> bool:
    return sum(lag.own.input_elements for lag in late) >= _HEAVIER * sum(lag.typical.input_elements for lag in late)


def _cause(late: list[_Lag]) -> str:
    def explains(measure: Callable[[StepEnd], float]) -> bool:
        return sum(lag.excess(measure) for lag in late) >= sum(lag.late_ms for lag in late) / 2

    if explains(lambda step: step.gc_ms):
        return "garbage_collection"
    if explains(lambda step: step.input_ms):
        return "input"
    if _has_more_data(late) and sum(lag.follows_from_batch for lag in late) >= _MOSTLY * len(late):
        return "heavier_batch"
    return "between_steps" if explains(lambda step: step.between_ms) else "compute"
