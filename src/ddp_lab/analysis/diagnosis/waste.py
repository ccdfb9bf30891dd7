"""Jobs that run, but waste data or hardware: duplicate_data, redundant_sync and oversubscribed."""

import statistics
from bisect import bisect_left
from collections import defaultdict

from ddp_lab.analysis.diagnosis.wording import fold, singled_out, subject
from ddp_lab.core.phrases import counted
from ddp_lab.core.runs.events import Epoch, Group, Issue, StepEnd
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.records import Finding

DISTINCT_BATCHES = 3  # a constant batch, as in a benchmark, is the same everywhere on purpose
_LEAST_ELEMENTS = 4  # a single label can be equal by chance


def duplicate_data(evidence: Evidence) -> Finding | None:
    return _same_batches(evidence) or _same_order(evidence)


def why_not_judged(evidence: Evidence) -> str | None:
    """A mixture of experts has such all-to-alls too, and there the same batches would be a fault."""
    if any(_share_sequences(evidence, ranks) for ranks in _twins(evidence)):
        return "ranks that exchange all-to-alls have the same batches, which is right only if they divide them"
    return None


def _twins(evidence: Evidence) -> dict[tuple[int, ...], dict[int, int]]:
    """The ranks that have the same batches, and the batch of each such step."""
    holders: dict[tuple[int, str | None, int], list[int]] = defaultdict(list)
    for rank in evidence.ranks:
        for step in rank.journal.all(StepEnd):
            if step.input_hash is not None and step.input_elements >= _LEAST_ELEMENTS:
                holders[step.step, step.group, step.input_hash].append(rank.rank)
    shared: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    for (index, _, batch), ranks in holders.items():
        if len(ranks) > 1:
            shared[tuple(ranks)][index] = batch
    # With few distinct batches, ranks meet by chance. So it must hold in nearly every step since it began.
    hashed = sorted({index for index, _, _ in holders})
    return {
        ranks: batches
        for ranks, batches in shared.items()
        if len(set(batches.values())) >= DISTINCT_BATCHES
        and len(batches) >= 0.8 * (bisect_left(hashed, _reached(evidence, ranks)) - bisect_left(hashed, min(batches)))
    }


def _same_batches(evidence: Evidence) -> Finding | None:
    twins = {ranks: batches for ranks, batches in _twins(evidence).items() if not _share_sequences(evidence, ranks)}
    if not twins:
        return None
    ranks, first = sorted({rank for group in twins for rank in group}), min(min(batches) for batches in twins.values())
    return Finding(
        "duplicate_data",
        "warning",
        f"{subject(ranks)} train on the same batches from step {first} on.",
        "Shard the data by rank: use DistributedSampler, or split an iterable data set or seed its generator by rank.",
        singled_out(ranks, len(evidence.ranks)),
        step=first,
        where=evidence.ranks[ranks[0]].journal.all(StepEnd)[-1].where,
        cause="same_batches",
        evidence=fold(
            {
                rank: f"the same inputs as rank {group[0]} in {len(batches)} steps"
                for group, batches in twins.items()
                for rank in group[1:]
            }
        ),
    )


def _share_sequences(evidence: Evidence, ranks: tuple[int, ...]) -> bool:
    """They have a group of their own for all-to-alls, so each takes a part of the one batch, as under Ulysses."""
    journal = evidence.ranks[ranks[0]].journal
    own = {group.name for group in journal.all(Group) if group.ranks == list(ranks)}
    return bool(own) and any(issue.group in own and issue.op.startswith("all_to_all") for issue in journal.all(Issue))


def _reached(evidence: Evidence, ranks: tuple[int, ...]) -> int:
    return min(evidence.ranks[rank].journal.all(StepEnd)[-1].step for rank in ranks) + 1


def _same_order(evidence: Evidence) -> Finding | None:
    repeats = {
        rank.rank: found[0]
        for rank in evidence.ranks
        if (found := [epoch for epoch in rank.journal.all(Epoch) if epoch.order == epoch.previous_order])
    }
    if not repeats:
        return None
    first = min(repeats.values(), key=lambda epoch: epoch.step)
    return Finding(
        "duplicate_data",
        "warning",
        f"A shuffled epoch repeats the order of the one before it, from step {first.step} on.",
        "Call sampler.set_epoch(epoch) before each epoch, and do not seed the shuffle with the same number again.",
        singled_out(list(repeats), len(evidence.ranks)),
        step=first.step,
        where=first.where,
        cause="same_order",
        evidence=fold({rank: f"drew the same first indices again at {epoch.where}" for rank, epoch in repeats.items()}),
    )


def redundant_sync(evidence: Evidence) -> Finding | None:
    steps = next((steps for rank in evidence.ranks if (steps := rank.journal.all(StepEnd))), [])
    repeated = [step for step in steps if step.reductions > 1]
    if len(evidence.ranks) == 1 or len(repeated) < 2 or len(repeated) * 2 <= len(steps):
        return None
    return Finding(
        "redundant_sync",
        "warning",
        f"Gradients are all-reduced {statistics.median_low(step.reductions for step in repeated)} times per optimizer "
        f"update, in {len(repeated)} of {len(steps)} updates. Once would give the same result.",
        "Run both the forward and the backward pass of every micro-batch but the last under model.no_sync().",
        step=repeated[0].step,
        where=repeated[0].where,
    )


def oversubscribed(evidence: Evidence) -> Finding | None:
    hosts: dict[str, list[RankEvidence]] = defaultdict(list)
    for rank in evidence.ranks:
        if "cores" in rank.env:
            hosts[rank.env["host"]].append(rank)
    crowded = {host: lack for host, ranks in hosts.items() if (lack := _shortage(ranks))}
    if not crowded:
        return None
    lack = next(iter(crowded.values()))
    advice = "Use a rank a GPU." if "GPU" in lack else "Use fewer ranks a host, or a lower OMP_NUM_THREADS."
    message = f"{lack}, so timings are not representative."
    return Finding(
        "oversubscribed", "warning", message, f"{advice} Correctness is not affected.", hosts=sorted(crowded)
    )


def _shortage(ranks: list[RankEvidence]) -> str | None:
    gpus = [rank.env["device_id"] for rank in ranks if rank.env.get("device_id")]
    if len(set(gpus)) < len(gpus):
        return f"{len(gpus)} ranks share {counted(len(set(gpus)), 'GPU')}"
    # A scheduler may give each rank cores of its own, and a container may cap them all.
    cores = len({core for rank in ranks for core in rank.env["cpu_affinity"]})
    cores = min([cores, *(rank.env["cores"] for rank in ranks if rank.env["cores"] < len(rank.env["cpu_affinity"]))])
    threads = sum(1 if gpus else rank.env["threads"] for rank in ranks)
    return (
        f"{counted(len(ranks), 'rank')} with {threads} threads share {counted(cores, 'core')}"
        if threads > cores
        else None
    )
