"""The hosts and their links: in which order to time them, which are slow, and whose fault that is."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median_high
from typing import TypeVar

from ddp_lab.core.phrases import ranks_phrase

T = TypeVar("T")
Link = tuple[int, int]
Bout = list[Link]  # links that share hardware, and so are always timed together


@dataclass(frozen=True)
class Blame:
    ranks: list[int]  # most of their links are bad
    links: list[Link]  # the bad links that these ranks do not explain
    is_everywhere: bool = False


class Fleet:
    def __init__(self, places: Sequence[tuple[str, int]]) -> None:
        """`places` has each rank's host and local rank. Nodes that share a name are numbered."""
        seen: Counter[tuple[str, int]] = Counter()
        self.host_of: list[str] = []
        self.hosts: dict[str, list[int]] = defaultdict(list)
        for rank, place in enumerate(places):
            seen[place] += 1
            self.host_of.append(place[0] if seen[place] == 1 else f"{place[0]}#{seen[place]}")
            self.hosts[self.host_of[-1]].append(rank)

    def crosses(self, link: Link) -> bool:
        return self.host_of[link[0]] != self.host_of[link[1]]

    def rounds(self) -> list[list[Bout]]:
        """All pairs within a host; between two hosts, each rank with its counterpart. No rank is in a round twice."""
        hosts = list(self.hosts.values())
        within = [[bout for bout in bouts if bout] for bouts in zip_longest(*map(tournament, hosts))]
        between = [[list(zip(one, other, strict=False)) for one, other in pairs] for pairs in tournament(hosts)]
        return [*within, *between]

    def usual(self, rates: Mapping[Link, float]) -> dict[bool, float]:
        """The median, by whether a link crosses hosts.

        It is taken over ranks, of each one's own median: one slow host among three has two of the three links.
        """
        own: dict[bool, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for link, rate in rates.items():
            for rank in link:
                own[self.crosses(link)][rank].append(rate)
        return {crosses: median_high(map(median_high, ranks.values())) for crosses, ranks in own.items()}

    def slow(self, rates: Mapping[Link, float], share_of_median: float, floor: float | None) -> set[Link]:
        usual = self.usual(rates)
        return {
            link for link, rate in rates.items() if rate < max(share_of_median * usual[self.crosses(link)], floor or 0)
        }

    def name(self, ranks: Collection[int]) -> list[str]:
        """A host by its name where all its ranks are meant, and else with those that are."""
        some = {host: [rank for rank in members if rank in ranks] for host, members in self.hosts.items()}
        return [
            host if own == self.hosts[host] else f"{ranks_phrase(own)} on {host}" for host, own in some.items() if own
        ]

    def name_link(self, link: Link) -> str:
        return " - ".join(f"rank {rank} ({self.host_of[rank]})" for rank in link)


def tournament(players: Sequence[T]) -> list[list[tuple[T, T]]]:
    """Rounds in which each meets each once, by the circle method."""
    seats = len(players) + len(players) % 2
    rounds = []
    for turn in range(seats - 1):
        pairs = [
            (turn, seats - 1),
            *(((turn + k) % (seats - 1), (turn - k) % (seats - 1)) for k in range(1, seats // 2)),
        ]
        rounds.append([(players[min(pair)], players[max(pair)]) for pair in pairs if max(pair) < len(players)])
    return [pairs for pairs in rounds if pairs]


def blame(links: Collection[Link], bad: Collection[Link]) -> Blame:
    """Takes out the rank with the largest share of bad links, for as long as one has several and most of them bad."""
    if len(bad) == len(links) > 1:
        return Blame([], sorted(bad), is_everywhere=True)
    remaining, unexplained, ranks = set(links), set(bad), []
    while unexplained:
        degree, faults = (Counter(rank for link in group for rank in link) for group in (remaining, unexplained))
        worst = max(sorted(faults), key=lambda rank: (faults[rank] > 1, faults[rank] / degree[rank]))
        if faults[worst] < 2 or 2 * faults[worst] <= degree[worst]:
            break
        ranks.append(worst)
        remaining = {link for link in remaining if worst not in link}
        unexplained &= remaining
    return Blame(sorted(ranks), sorted(unexplained))
