"""Which group each group is compared with."""

from collections import defaultdict
from collections.abc import Sequence

from ddp_lab.analysis.compare.groups import Group, is_free_form, newer_keys
from ddp_lab.analysis.plain_text import printable
from ddp_lab.core.errors import InvalidInput, suggest
from ddp_lab.core.phrases import name_some

_Identity = frozenset[tuple[str, str | None]]
_NAMES_A_SIDE = ("label", "python")  # before and after an upgrade these differ, and the job is still the same


def match(groups: Sequence[Group], keys: Sequence[str], metrics: Sequence[str]) -> dict[Group, Group | str]:
    """For each group that is no baseline: its baseline, or why it has none. `keys` are those of --match."""
    known = {key for group in groups for key in group.facts}
    for key in keys:
        if key not in known:
            raise InvalidInput(f"--match {key}: no run has this key. {printable(suggest(key, known))}")
    baselines = [group for group in groups if group.in_baseline]
    others = [group for group in groups if not group.in_baseline]
    if not baselines:
        return _match_within(others, keys, metrics)
    if len(baselines) == len(others) == 1:
        return {others[0]: baselines[0]}

    aside = {*_NAMES_A_SIDE, *newer_keys(groups)}
    alike: dict[_Identity, list[Group]] = defaultdict(list)

    def identity(group: Group) -> _Identity:
        if keys:
            return frozenset((key, group.facts.get(key)) for key in keys)
        return frozenset(item for item in group.config.items() if item[0] not in aside)

    def baseline_of(group: Group) -> Group | str:
        if (own := identity(group)) in alike:
            return _nearest(group, alike[own])
        if keys:
            return f"no group of the baseline has the same {', '.join(keys)}. Run one, or give --match fewer keys."
        differing = sorted({key for key, _ in min((own ^ other for other in alike), key=len)})
        return (
            f"no group of the baseline has this config; the nearest differs in {name_some(differing)}. "
            "Name the keys that must be equal with --match KEY,KEY."
        )

    for group in baselines:
        alike[identity(group)].append(group)
    return {group: baseline_of(group) for group in others}


def _match_within(groups: Sequence[Group], keys: Sequence[str], metrics: Sequence[str]) -> dict[Group, Group | str]:
    """The first group that has the earliest of `metrics` is the baseline of all that share its `keys`."""
    alike = defaultdict(list)
    for group in groups:
        alike[tuple(group.facts.get(key) for key in keys)].append(group)
    matches: dict[Group, Group | str] = {}
    for members in alike.values():
        first = next((group for name in metrics for group in members if name in group.metric_names), members[0])
        matches |= {group: first for group in members if group is not first}
        if len(members) == 1 < len(groups):
            matches[first] = f"no other group has the same {', '.join(keys)}. Give --match fewer keys."
    return matches


def _nearest(group: Group, candidates: Sequence[Group]) -> Group | str:
    distances = {candidate: len(_differences(group, candidate)) for candidate in candidates}
    least = min(distances.values())
    nearest = [candidate for candidate, distance in distances.items() if distance == least]
    if len(nearest) == 1:
        return nearest[0]
    return (
        f"{len(nearest)} groups of the baseline fit equally, which differ in "
        f"{name_some(_differences(nearest[0], nearest[1]))}. Narrow --baseline, or name more keys with --match."
    )


def _differences(one: Group, other: Group) -> list[str]:
    ours, theirs = one.software | one.config, other.software | other.config
    keys = (key for key in ours | theirs if is_free_form(key) or (key in ours and key in theirs))
    return [key for key in keys if ours.get(key) != theirs.get(key)]
