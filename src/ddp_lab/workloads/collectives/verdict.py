"""From the fleet's measurements and the overlay's expectations to checks, and to the hosts to exclude."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import median_high

from ddp_lab.core.expectations import Expectations
from ddp_lab.core.phrases import counted, name_some, number
from ddp_lab.core.runs.records import Check
from ddp_lab.workloads.collectives.fleet import Fleet, Link, blame
from ddp_lab.workloads.collectives.transport import matches

_KINDS = {False: "within hosts", True: "between hosts"}


@dataclass
class Verdict:
    fleet: Fleet
    expect: Expectations
    checks: list[Check] = field(default_factory=list)
    excluded: set[str] = field(default_factory=set)
    has_unowned_fault: bool = False

    def slow_devices(self, tflops: Mapping[int, float]) -> list[int]:
        least = max(self.expect.tflops_of_median_min * median_high(tflops.values()), self.expect.tflops_min or 0)
        return [rank for rank, rate in tflops.items() if rate < least]

    def judge_devices(self, tflops: Mapping[int, float]) -> None:
        """`tflops` is by the first rank on each device."""
        slow, hosts = self.slow_devices(tflops), self.fleet.host_of
        self.excluded |= {hosts[rank] for rank in slow}
        named = [f"{hosts[rank]} (rank {rank}) at {number(tflops[rank])}" for rank in slow]
        found = f"Slow: {name_some(named, 8)}" if slow else f"The slowest device has {number(min(tflops.values()))}"
        floor = "" if self.expect.tflops_min is None else f", and expect.tflops_min is {self.expect.tflops_min:g}"
        detail = f"{found} TFLOP/s. The median is {number(median_high(tflops.values()))}{floor}."
        self.checks.append(Check("matmul_rate", not slow, detail))

    def slow_links(self, gbps: Mapping[Link, float]) -> set[Link]:
        return self.fleet.slow(gbps, self.expect.busbw_of_median_min, self.expect.busbw_gbps_min)

    def judge_bandwidth(self, gbps: Mapping[Link, float]) -> None:
        if not gbps:
            self.checks.append(Check("link_bandwidth", None, "One rank has no link."))
            return
        slow, floor = self.slow_links(gbps), self.expect.busbw_gbps_min
        found = (
            f"Slow: {self._accuse(gbps, slow)}, down to" if slow else f"The slowest of {counted(len(gbps), 'link')} has"
        )
        medians = " and ".join(f"{number(rate)} {_KINDS[kind]}" for kind, rate in self.fleet.usual(gbps).items())
        detail = f"{found} {number(min(gbps[link] for link in slow or gbps))} GB/s. The median is {medians}"
        detail += "." if floor is None else f", and expect.busbw_gbps_min is {floor:g}."
        self.checks.append(Check("link_bandwidth", not slow, detail))

    def judge_values(self, wrong: Mapping[Link, int]) -> None:
        bad = {link for link, count in wrong.items() if count}
        detail = f"Wrong values came over {self._accuse(wrong, bad)}." if bad else "Every link delivered what was sent."
        self.checks.append(Check("link_values_right", not bad, detail))

    def judge_transport(self, transports: Mapping[Link, set[str]], backend: str) -> None:
        """With several hosts it is the links between them that count."""
        if (expected := self.expect.transport) is None:
            return
        chosen = {
            link: names for link, names in transports.items() if self.fleet.crosses(link) or len(self.fleet.hosts) == 1
        }
        if backend != "nccl" or not chosen or not all(chosen.values()):
            reason = "NCCL's log does not show each link" if backend == "nccl" else f"the backend is {backend}"
            self.checks.append(Check("transport", None, f"expect.transport={expected} is about NCCL, and {reason}."))
            return
        others = {link: {name for name in names if not matches(expected, name)} for link, names in chosen.items()}
        bad = {link for link, names in others.items() if names}
        names = ", ".join(sorted(set().union(*(others if bad else chosen).values())))
        detail = f"NCCL chose {names}" + (f", not {expected}, for {self._accuse(chosen, bad)}." if bad else ".")
        self.checks.append(Check("transport", not bad, detail))

    def conclusion(self, others_passed: bool) -> str:
        text = f"Hosts to exclude: {','.join(sorted(self.excluded)) or 'none'}"
        if self.has_unowned_fault or not others_passed:
            return f"Not all of what failed can be put down to one host. {text}"
        return text

    def _accuse(self, links: Collection[Link], bad: Collection[Link]) -> str:
        """Names the culprits, and excludes their hosts."""
        fleet, names = self.fleet, []
        for crosses, kind in _KINDS.items():
            found = blame(*([link for link in group if fleet.crosses(link) == crosses] for group in (links, bad)))
            if found.is_everywhere:
                names.append(f"every link {kind}")
            else:
                names += [f"the links of {name}" for name in fleet.name(found.ranks)]
                names += [f"the link {fleet.name_link(link)}" for link in found.links]
            # A link within a host is that host's. One between two may be either's, or a switch's.
            is_unowned = crosses or (found.is_everywhere and len(fleet.hosts) > 1)
            owners = found.ranks if is_unowned else [*found.ranks, *(link[0] for link in found.links)]
            self.excluded |= {fleet.host_of[rank] for rank in owners}
            self.has_unowned_fault |= is_unowned and bool(found.links)
        return name_some(names, 8)
