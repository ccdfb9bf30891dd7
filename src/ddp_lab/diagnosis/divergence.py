"""replica_divergence: parameters that should be equal on all ranks are not."""

from collections import defaultdict

from ddp_lab.diagnosis.scene import Scene
from ddp_lab.diagnosis.wording import fold, minority
from ddp_lab.phrases import counted, name_some, ranks_phrase
from ddp_lab.runs.events import Averaging, Digest, Issue, Layout
from ddp_lab.runs.records import Finding

_Sample = dict[int, Digest]  # one moment's digests, by rank
_DATA_PARALLEL_OPS = ("all_reduce", "broadcast", "barrier", "monitored_barrier", "reduce", "gather")


def replica_divergence(scene: Scene) -> Finding | None:
    found = [] if any(rank.journal.all(Averaging) for rank in scene.ranks) else _from_digests(scene)
    if found:
        return min(found, key=lambda finding: finding.step or 0)
    check = scene.evidence.failed_check("replicas_equal")
    return Finding("replica_divergence", "error", check.detail, _cause({}, None, [])[1]) if check else None


def _from_digests(scene: Scene) -> list[Finding]:
    layouts = {layout.id: layout for rank in scene.ranks for layout in rank.journal.all(Layout)}
    series: dict[tuple[str, int], dict[tuple[int, int], _Sample]] = defaultdict(lambda: defaultdict(dict))
    for rank in scene.ranks:
        for digest in rank.journal.all(Digest):
            series[digest.group, digest.layout][digest.reduced, digest.updates_since][rank.rank] = digest
    findings = []
    for (_, layout_id), moments in series.items():
        samples = [sample for _, sample in sorted(moments.items()) if _is_comparable(sample)]
        layout = layouts.get(layout_id)
        if layout is None or not samples or not (layout.wrapped or _are_replicas(scene, samples)):
            continue
        # Replicas that came together again, as after loading a checkpoint, were meant to part.
        # A sample that lacks some ranks cannot show that.
        widest = max(map(len, samples))
        healed = max(
            (i for i, sample in enumerate(samples) if len(sample) == widest and not _differs(sample)), default=-1
        )
        parted = [sample for sample in samples[healed + 1 :] if _differs(sample)]
        if parted and (len(parted[0]) == widest or parted[1:] or scene.evidence.ending):
            findings.append(_describe(parted[0], layout, samples[healed] if healed >= 0 else None))
    return findings


def _is_comparable(sample: _Sample) -> bool:
    # Under join(), a rank that ran out of data has missed updates, and is made whole when the join ends.
    uneven = any(digest.joining for digest in sample.values()) and len({d.step for d in sample.values()}) > 1
    return len(sample) > 1 and not uneven


def _differs(sample: _Sample) -> bool:
    return len({digest.checksums for digest in sample.values()}) > 1


def _are_replicas(scene: Scene, samples: list[_Sample]) -> bool:
    """Parameters outside DDP may be shards. Those that began equal, in a job that exchanges no activations, are not."""
    if _differs(samples[0]):
        return False
    issues, last_step = scene.ranks[0].journal.all(Issue), scene.ranks[0].step or 0
    exchanging = {issue.step for issue in issues if issue.op not in _DATA_PARALLEL_OPS}
    return len(exchanging) * 2 <= last_step - (issues[0].step if issues else 0)


def _describe(sample: _Sample, layout: Layout, equal: _Sample | None) -> Finding:
    variants = {digest.checksums for digest in sample.values()}
    names = [name for i, name in enumerate(layout.names) if len({sums[8 * i : 8 * i + 8] for sums in variants}) > 1]
    odd = minority({rank: digest.checksums for rank, digest in sample.items()})
    first = sample[odd[0] if odd else min(sample)]
    last_equal = min(digest.step for digest in equal.values()) if equal else -1
    since = f"step {first.step}" if first.step - last_equal <= 1 else f"a step from {last_equal + 1} to {first.step}"
    cause, advice, reason = _cause(sample, layout, names)
    numbers: dict[str, int] = {}
    sayings = {
        rank: f"version {numbers.setdefault(digest.checksums, len(numbers) + 1)} of the weights "
        f"after {counted(digest.step + 1, 'update')}"
        + (
            f", learning rate {', '.join(f'{rate:g}' for rate in digest.learning_rates)}"
            if cause == "learning_rate"
            else ""
        )
        for rank, digest in sample.items()
    }
    who = f"on {ranks_phrase(odd)}" if odd else "between the ranks"
    message = f"{len(names)} of {len(layout.names)} parameters differ {who} since {since} ({name_some(names)}){reason}."
    return Finding(
        "replica_divergence",
        "error",
        message,
        advice,
        odd,
        step=first.step,
        where=first.where,
        cause=cause,
        evidence=fold(sayings),
    )


def _cause(sample: _Sample, layout: Layout | None, names: list[str]) -> tuple[str | None, str, str]:
    """Its name, what to change, and its words in the message."""
    digests = list(sample.values())
    if layout and (not layout.wrapped or (names and set(names) <= set(layout.loose))):
        advice = "Wrap the model in DDP after its last parameter was added or unfrozen, or wrap it again."
        return (
            "no_bucket",
            advice if layout.wrapped else "Put them inside the module that DDP wraps.",
            ": they are in no DDP bucket",
        )
    if any(not digest.reduced or digest.updates_since > 1 for digest in digests):
        advice = "Call the DDP wrapper, not its .module, and run an update's last forward and backward outside no_sync."
        return "no_gradient_sync", advice, ": that update's gradients were never reduced"
    if len({tuple(digest.learning_rates) for digest in digests}) > 1:
        advice = "Step the scheduler on every rank alike, and give it only metrics that were all-reduced."
        return "learning_rate", advice, ": the ranks' learning rates differ"
    if len({digest.step for digest in digests}) > 1:
        return (
            "skipped_update",
            "Skip an update on all ranks together or on none.",
            ": the ranks made different numbers of updates",
        )
    return (
        None,
        "Look for what changes weights, gradients or optimizer state on some ranks only, such as loading a checkpoint.",
        "",
    )
