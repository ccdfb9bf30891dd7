"""replica_divergence: parameters that should be equal on all ranks are not."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ddp_lab.analysis.diagnosis.frameworks import framework
from ddp_lab.analysis.diagnosis.wait_graph import WaitGraph
from ddp_lab.analysis.diagnosis.wording import fold, minority, singled_out
from ddp_lab.core.phrases import counted, name_some, ranks_phrase
from ddp_lab.core.runs.events import Averaging, Digest, Issue, Layout
from ddp_lab.core.runs.records import Finding

_Sample = dict[int, Digest]  # one moment's digests, by rank
_MOST_METRICS = 16  # elements in a collective that is only for logging


def replica_divergence(graph: WaitGraph) -> Finding | None:
    found = [] if any(rank.journal.all(Averaging) for rank in graph.ranks) else _from_digests(graph)
    if found:
        first, _ = min(found, key=lambda each: each[0].step or 0)
        # Without a majority, one group among several that agree is still a place to look.
        parted = {rank for finding, ranks in found if finding.step == first.step for rank in ranks}
        return replace(first, ranks=first.ranks or singled_out(list(parted), len(graph.ranks)))
    check = graph.evidence.failed_check("replicas_equal")
    return Finding("replica_divergence", "error", check.detail, framework().drift) if check else None


def why_not_compared(graph: WaitGraph) -> str | None:
    if any(rank.journal.all(Averaging) for rank in graph.ranks):
        return "the script averages its weights"
    for layout, samples in _series(graph):
        is_reduced = layout.wrapped or len(layout.loose) < len(layout.names)
        # An optimizer that was built before the model was sharded holds copies that never change.
        is_stale = len(samples) > 1 and len({digest.checksums for each in samples for digest in each.values()}) == 1
        if is_reduced or (not is_stale and _are_replicas(graph, layout, samples[0], samples[-1])):
            return None
    checks = (check for rank in graph.ranks if rank.report for check in rank.report.checks)
    if any(check.name == "replicas_equal" and check.passed is not None for check in checks):
        return None
    return "no parameter is known to be whole on two ranks"


def left_out(graph: WaitGraph) -> list[str]:
    """Presumed replicas that are not compared, since they may be shards."""
    names = (name for layout, _, shards in _moments(graph) for name in layout.presumed if name in shards)
    return list(dict.fromkeys(names))


def _series(graph: WaitGraph) -> Iterator[tuple[Layout, list[_Sample]]]:
    """The same as `_moments`, without the parameters that may be shards."""
    for layout, samples, shards in _moments(graph):
        if len(shards) < len(layout.names):
            yield layout, _without(shards, layout, samples) if shards else samples


def _moments(graph: WaitGraph) -> Iterator[tuple[Layout, list[_Sample], set[str]]]:
    """For each group's set of parameters, the moments at which its ranks can be compared, and the possible shards."""
    layouts = {layout.id: layout for rank in graph.ranks for layout in rank.journal.all(Layout)}
    series: dict[tuple[str, int], dict[tuple[int, int], _Sample]] = defaultdict(lambda: defaultdict(dict))
    for rank in graph.ranks:
        for digest in rank.journal.all(Digest):
            series[digest.group, digest.layout][digest.reduced, digest.updates_since][rank.rank] = digest
    for (group, layout_id), moments in series.items():
        samples = [sample for _, sample in sorted(moments.items()) if _is_comparable(sample)]
        if samples and (layout := layouts.get(layout_id)):
            yield layout, samples, _possible_shards(graph, group, layout, samples)


def _possible_shards(graph: WaitGraph, group: str, layout: Layout, samples: list[_Sample]) -> set[str]:
    """Of the presumed replicas: all, if the script exchanges activations, and else the few that began unequal."""
    if not layout.presumed or _exchanges_activations(graph, group, samples):
        return set(layout.presumed)
    unequal = set(layout.presumed).intersection(_differing(samples[0], layout))
    return unequal if len(unequal) < len(layout.presumed) else set()


def _exchanges_activations(graph: WaitGraph, group: str, samples: list[_Sample]) -> bool:
    """Whether the script itself does, among these ranks and in most steps."""
    rank, members = min(samples[-1]), graph.members(group)
    issues = (issue for issue in graph.ranks[rank].journal.all(Issue) if not issue.is_frameworks)
    exchanges = {(issue.group, issue.step) for issue in issues if _may_carry_activations(issue)}
    among = {name for name in {name for name, _ in exchanges} if set(graph.members(name)) <= set(members)}
    steps = {sample[rank].step for sample in samples if rank in sample} - {-1}
    return 2 * len(steps & {step for name, step in exchanges if name in among}) > len(steps)


def _without(shards: set[str], layout: Layout, samples: list[_Sample]) -> list[_Sample]:
    def blank(sums: str) -> str:
        return "".join("0" * 8 if name in shards else sums[8 * i : 8 * i + 8] for i, name in enumerate(layout.names))

    return [{rank: each._replace(checksums=blank(each.checksums)) for rank, each in s.items()} for s in samples]


def _from_digests(graph: WaitGraph) -> list[tuple[Finding, list[int]]]:
    """Each with the ranks that were compared."""
    findings = []
    for layout, samples in _series(graph):
        # Replicas that came together again, as after loading a checkpoint, were meant to part.
        # A sample that lacks some ranks cannot show that.
        widest = max(map(len, samples))
        healed = max(
            (i for i, sample in enumerate(samples) if len(sample) == widest and not _differs(sample)), default=-1
        )
        parted = [sample for sample in samples[healed + 1 :] if _differs(sample)]
        is_settled = parted and (len(parted[0]) == widest or parted[1:] or graph.evidence.ending)
        if is_settled and (layout.wrapped or _are_replicas(graph, layout, samples[0], parted[0])):
            finding = _describe(graph, parted[0], layout, samples[healed] if healed >= 0 else None)
            findings.append((finding, graph.members(next(iter(parted[0].values())).group)))
    return findings


def _is_comparable(sample: _Sample) -> bool:
    # Under join(), a rank that ran out of data has missed updates, and is made whole when the join ends.
    uneven = any(digest.joining for digest in sample.values()) and len({d.step for d in sample.values()}) > 1
    return len(sample) > 1 and not uneven


def _differs(sample: _Sample) -> bool:
    return len({digest.checksums for digest in sample.values()}) > 1


def _are_replicas(graph: WaitGraph, layout: Layout, first: _Sample, parted: _Sample) -> bool:
    """Parameters that no framework looks after may be shards, or each rank's own on purpose."""
    if set(_differing(parted, layout)) - set(layout.loose):  # the script itself all-reduces their gradients here
        return True
    if _differs(first):
        return False
    rank, step = next((rank, digest.step) for rank, digest in parted.items())
    journal = graph.ranks[rank].journal
    issues = [issue for issue in journal.all(Issue) if issue.step == step]
    by_hand = _reduced_by_hand(journal.all(Layout))
    exchanged = Counter(_elements(issue.shape) for issue in issues if _may_carry_activations(issue))
    if exchanged - by_hand or any(issue.op in ("send", "recv") for issue in issues):
        return False  # the model is split, and shards of one seed begin equal too
    if not by_hand and not any(issue.role == "gradient" for issue in journal.all(Issue)):
        # The reduction was forgotten, unless each rank was set to try a learning rate of its own.
        return len({tuple(digest.learning_rates) for digest in first.values()}) == 1
    # They were forgotten if they are trained together with parameters that are reduced.
    return any(
        issue.role == "gradient" or (issue.op == "all_reduce" and _elements(issue.shape) in by_hand) for issue in issues
    )


def _reduced_by_hand(layouts: list[Layout]) -> Counter[int]:
    """The sizes of the gradients that the script all-reduces itself. Such a parameter's name ends with its shape."""
    names = {name for layout in layouts if not layout.wrapped for name in set(layout.names) - set(layout.loose)}
    return Counter(_elements(name.rpartition("[")[2]) for name in names)


def _may_carry_activations(issue: Issue) -> bool:
    if issue.role == "activations":
        return True
    if issue.is_frameworks or issue.op in ("broadcast", "barrier", "monitored_barrier"):
        return False
    return _elements(issue.shape) > _MOST_METRICS or issue.op.startswith("all_to_all")


def _elements(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape)))


def _differing(sample: _Sample, layout: Layout) -> list[str]:
    variants = {digest.checksums for digest in sample.values()}
    return [name for i, name in enumerate(layout.names) if len({sums[8 * i : 8 * i + 8] for sums in variants}) > 1]


def _describe(graph: WaitGraph, sample: _Sample, layout: Layout, equal: _Sample | None) -> Finding:
    names = _differing(sample, layout)
    cause, advice, reason = _cause(graph, sample, layout, names)
    odd = minority({rank: digest.checksums for rank, digest in sample.items()}) or _odd_by_cause(graph, sample, cause)
    first = sample[odd[0] if odd else min(sample)]
    last_equal = min(digest.step for digest in equal.values()) if equal else -1
    since = f"step {first.step}" if first.step - last_equal <= 1 else f"a step from {last_equal + 1} to {first.step}"
    since = "the start" if first.step < 0 else since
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
    who = (
        f"on {ranks_phrase(odd)}"
        if odd
        else f"between {ranks_phrase(sample) if len(sample) < len(graph.ranks) else 'the ranks'}"
    )
    message = f"{len(names)} of {len(layout.names)} parameters differ {who} since {since} ({name_some(names)}){reason}."
    return Finding(
        "replica_divergence",
        "error",
        message,
        advice,
        odd,
        step=max(0, first.step),
        where=first.where,
        cause=cause,
        evidence=fold(sayings),
    )


def _odd_by_cause(graph: WaitGraph, sample: _Sample, cause: str | None) -> list[int]:
    """Two replicas have no majority, but the ranks that hold the other shards can make one."""
    if cause != "learning_rate":
        behind = _behind(graph, sample)
        return behind if 2 * len(behind) < len(graph.ranks) else []
    step = sample[min(sample)].step
    digests = ((rank.rank, digest) for rank in graph.ranks for digest in rank.journal.all(Digest))
    odd = minority({rank: tuple(digest.learning_rates) for rank, digest in digests if digest.step == step})
    return [rank for rank in odd if rank in sample]


def _behind(graph: WaitGraph, sample: _Sample) -> list[int]:
    """The ranks that had made fewer updates than the others when they reduced the gradients of this one together."""
    group, updates = sample[min(sample)].group, max(digest.step for digest in sample.values())
    steps: dict[int, dict[int, int]] = defaultdict(dict)
    for rank in sample:
        for issue in graph.ranks[rank].journal.all(Issue):
            if issue.group == group and issue.role == "gradient":
                steps[issue.seq][rank] = issue.step
    last = max((seq for seq, each in steps.items() if min(each.values()) <= updates and len(each) > 1), default=0)
    return sorted(rank for rank, step in steps[last].items() if step < max(steps[last].values()))


def _cause(graph: WaitGraph, sample: _Sample, layout: Layout, names: list[str]) -> tuple[str | None, str, str]:
    """Its name, what to change, and its words in the message."""
    digests, words = list(sample.values()), framework(layout.framework)
    if digests[0].step < 0:
        return "unequal_start", words.unequal_start, ""
    if names and set(names) <= set(layout.loose):
        if layout.wrapped and words.left_out:
            return "no_bucket", words.left_out, f": they are in no {words.name} bucket"
        issues = graph.ranks[min(sample)].journal.all(Issue)
        reducer = next((issue.framework for issue in issues if issue.role == "gradient"), "")
        return "no_bucket", framework(reducer).not_wrapped, ": their gradients are never all-reduced"
    if layout.wrapped and words.bypassed and any(not each.reduced or each.updates_since > 1 for each in digests):
        return "no_gradient_sync", words.bypassed, ": that update's gradients were never reduced"
    if len({tuple(digest.learning_rates) for digest in digests}) > 1:
        advice = "Step the scheduler on every rank alike, and give it only metrics that were all-reduced."
        return "learning_rate", advice, ": the ranks' learning rates differ"
    if len({digest.step for digest in digests}) > 1 or _behind(graph, sample):
        advice = "Skip an update on all ranks together or on none."
        return "skipped_update", advice, ": the ranks made different numbers of updates"
    return None, words.drift, ""
