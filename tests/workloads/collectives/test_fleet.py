from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_lab.core.expectations import Expectations
from ddp_lab.workloads.collectives import transport
from ddp_lab.workloads.collectives.fleet import Fleet
from ddp_lab.workloads.collectives.patterns import Patterns
from ddp_lab.workloads.collectives.sizes import fit_line, parse_size, size_range
from ddp_lab.workloads.collectives.verdict import Verdict


def fleet_of(hosts, ranks):
    return Fleet([(f"n{host}", local) for host in range(hosts) for local in range(ranks)])


def links_of(fleet):
    return [link for bouts in fleet.rounds() for bout in bouts for link in bout]


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 8))
def test_each_link_is_timed_once_and_no_rank_twice_in_a_round(hosts, ranks):
    fleet = fleet_of(hosts, ranks)
    wanted = [
        (a, b) for a, b in combinations(range(hosts * ranks), 2) if a // ranks == b // ranks or (b - a) % ranks == 0
    ]
    assert sorted(links_of(fleet)) == wanted and len(fleet.rounds()) <= hosts + ranks
    for bouts in fleet.rounds():
        busy = [rank for bout in bouts for link in bout for rank in link]
        assert len(busy) == len(set(busy))


def test_nodes_of_one_name_are_told_apart():
    assert dict(Fleet([("vm", 0), ("vm", 1), ("vm", 0), ("vm", 1)]).hosts) == {"vm": [0, 1], "vm#2": [2, 3]}


@pytest.mark.parametrize(
    ("hosts", "ranks", "is_slow", "floor", "named", "ending"),
    [
        (4, 4, lambda a, b: False, 5, None, "Hosts to exclude: none"),
        (3, 1, lambda a, b: 1 in (a, b), None, "the links of n1,", "Hosts to exclude: n1"),
        (5, 2, lambda a, b: (a // 2 == 3) != (b // 2 == 3), None, "the links of n3,", "Hosts to exclude: n3"),
        (6, 1, lambda a, b: {a, b} & {0, 4}, None, "the links of n0, the links of n4,", "Hosts to exclude: n0,n4"),
        (4, 2, lambda a, b: 5 in (a, b) and b - a > 1, None, "the links of rank 5 on n2,", "Hosts to exclude: n2"),
        (2, 4, lambda a, b: (a, b) == (4, 6), None, "the link rank 4 (n1) - rank 6 (n1),", "Hosts to exclude: n1"),
        (
            4,
            1,
            lambda a, b: (a, b) == (1, 3),
            None,
            "the link rank 1 (n1) - rank 3 (n3),",
            "one host. Hosts to exclude: none",
        ),
        (2, 1, lambda a, b: True, 5, "the link rank 0 (n0) - rank 1 (n1),", "one host. Hosts to exclude: none"),
        (4, 2, lambda a, b: False, 20, "every link between hosts,", "one host. Hosts to exclude: none"),
    ],
)
def test_a_slow_link_is_put_down_to_what_explains_it(hosts, ranks, is_slow, floor, named, ending):
    fleet = fleet_of(hosts, ranks)
    verdict = Verdict(fleet, Expectations(busbw_gbps_min=floor))
    rates = {link: (10 if fleet.crosses(link) else 100) / (4 if is_slow(*link) else 1) for link in links_of(fleet)}
    verdict.judge_bandwidth(rates)
    assert verdict.checks[0].passed == (named is None) and (
        named is None or f"Slow: {named} down" in verdict.checks[0].detail
    )
    assert verdict.conclusion(True).endswith(ending)


def test_a_link_that_corrupts_is_named():
    verdict = Verdict(fleet_of(3, 1), Expectations())
    verdict.judge_values({(0, 1): 0, (0, 2): 3, (1, 2): 1})
    assert not verdict.checks[0].passed and verdict.excluded == {"n2"}


LOG = """\
h:1:2 [0] NCCL INFO Channel 00/02 : 0 1 2 3
h:1:2 [0] NCCL INFO Channel 00/0 : 3[1] -> 0[0] [receive] via NET/Socket/0
h:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
h:1:2 [0] NCCL INFO Channel 01/1 : 0[0] -> 2[0] [send] via NET/IB/4(1)/GDRDMA/Shared
h:1:2 [0] NCCL INFO Channel 00 : 0[1b000] -> 3[1c000] via SHM/direct/direct
h:1:2 [0] NCCL INFO Channel 02/0 : 0[0] -> 4[0] [send] via NET/AWS Libfabric/0/GDRDMA
h:1:2 [0] NCCL INFO Channel 02/0 : 0[0] -> 5["""


def test_the_transports_are_read_from_the_log(tmp_path):
    environ = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_SUBSYS": "NET"}
    transport.ask_nccl_to_log(environ, tmp_path / "100%p.txt")
    assert (environ["NCCL_DEBUG"], environ["NCCL_DEBUG_SUBSYS"], transport.read_log(environ)) == (
        "INFO",
        "NET,INIT",
        "",
    )
    (tmp_path / "100%p.txt").write_bytes(b"\xff\n" + LOG.encode())
    assert transport.transports_from(0, transport.read_log(environ)) == {
        1: {"P2P/CUMEM"},
        2: {"NET/IB/GDRDMA"},
        3: {"SHM"},
        4: {"NET/AWS Libfabric/GDRDMA"},
    }


@pytest.mark.parametrize(
    ("expected", "odd_one", "passed", "excluded"),
    [
        ("ib", "NET/IBext_v8", True, set()),
        ("IB", "NET/AWS Libfabric/GDRDMA", False, {"n1"}),
        ("IB/GDRDMA", "NET/IB", False, {"n1"}),
        ("Socket", "NET/IB", False, set()),
        ("IB", None, None, set()),
    ],
)
def test_the_links_between_hosts_must_have_the_expected_transport(expected, odd_one, passed, excluded):
    fleet = fleet_of(3, 2)
    chosen = {link: {"NET/IB/GDRDMA" if fleet.crosses(link) else "P2P/CUMEM"} for link in links_of(fleet)}
    chosen |= {link: {odd_one} - {None} for link in [(0, 2), (2, 4)]}
    verdict = Verdict(fleet, Expectations(transport=expected))
    verdict.judge_transport(chosen, "nccl")
    assert (verdict.checks[0].passed, verdict.excluded) == (passed, excluded)


@settings(max_examples=30)
@given(st.floats(0, 1000), st.floats(0.01, 500))
def test_the_fit_recovers_a_line(latency_us, gbps):
    sizes = size_range(8, parse_size("1GiB", ""), 4)
    line = fit_line(sizes, [latency_us + size / gbps / 1e3 for size in sizes])
    assert (line.latency_us, line.gbps) == pytest.approx((latency_us, gbps), rel=1e-4, abs=1e-6)


def test_no_bandwidth_is_made_up_from_times_that_are_all_latency():
    assert fit_line([8, 64, 512], [30, 29, 31]) is None and fit_line([8], [30]) is None


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize(
    ("redop", "step"), [("sum", torch.add), ("prod", torch.mul), ("min", torch.minimum), ("max", torch.maximum)]
)
def test_reductions_are_exact_in_the_narrowest_types_and_need_every_rank(ranks, redop, step):
    for dtype in (torch.bfloat16, torch.int8):
        patterns = Patterns(ranks, torch.device("cpu"), dtype)
        total = patterns.term(redop, 0, 5000)
        for rank in range(1, ranks):
            assert not total.equal(patterns.reduced(redop, 0, 5000))
            total = step(total, patterns.term(redop, rank, 5000))
        assert total[100:].equal(patterns.reduced(redop, 100, 4900))
