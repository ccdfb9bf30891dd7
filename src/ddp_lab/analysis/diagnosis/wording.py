"""How findings speak of ranks and collectives."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from ddp_lab.analysis.diagnosis.frameworks import framework
from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.core.runs.events import Issue

_MAX_LINES = 6


def subject(ranks: list[int]) -> str:
    """`Rank 2` or `Ranks 0, 1`, to begin a sentence."""
    return ranks_phrase(ranks).capitalize()


def at_step(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def at_line(where: str | None) -> str:
    return f" at {where}" if where else ""


def fold(sayings: Mapping[int, str]) -> list[str]:
    """One line for all the ranks that say the same, and the rarest first."""
    ranks = defaultdict(list)
    for rank, saying in sayings.items():
        ranks[saying].append(rank)
    lines = [f"{ranks_phrase(who)}: {saying}" for saying, who in sorted(ranks.items(), key=lambda item: len(item[1]))]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - 2 : -1] = [f"... and {len(lines) - _MAX_LINES + 1} more variants"]
    return lines


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that differ from the usual value, or none if no value is the usual one."""
    counts = Counter(values.values()).most_common(2)
    if len(counts) < 2 or counts[0][1] == counts[1][1]:
        return []
    return sorted(rank for rank, value in values.items() if value != counts[0][0])


def singled_out(ranks: list[int], world_size: int) -> list[int]:
    """What all ranks do singles none of them out."""
    return [] if len(ranks) == world_size > 1 else sorted(ranks)


def collective(issue: Issue, *, sized: bool = False) -> str:
    """As in `all_gather of int64[4, 16] at train.py:37`. A module's name says more than a size, unless `sized`."""
    shapes = issue.shape.split(",")
    shown = " ".join(f"[{shape.replace('x', ', ')}]" for shape in (shapes[:1] if len(set(shapes)) == 1 else shapes))
    size, name, owner = f"{issue.dtype}{shown}" if issue.shape else "", issue.op, framework(issue.framework).name
    if issue.module is not None:
        name = f"{owner} {re.sub('(_into)?_tensor$', '', name)} of the {issue.role} of {issue.module}"
        place = f" in the backward pass of {issue.where}" if issue.backward and issue.where else at_line(issue.where)
        return f"{name}{f' ({size})' if sized and size else ''}{place}"
    if issue.is_frameworks:
        name = f"gradient {name}" if issue.role == "gradient" else f"{owner}'s own {name}"
    if issue.argument not in ("", "sum", "tag 0"):
        name += f" ({issue.argument})"
    return f"{name}{f' of {size}' if size else ''}{at_line(issue.where)}"
