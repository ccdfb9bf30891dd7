import pytest

from harness import SPECIMENS

QUICK = ("steps=2", "warmup_steps=1", "workload.min_bytes=48", "workload.max_bytes=300K", "workload.step_factor=100")
COLUMNS = ["op", "size_bytes", "count", "type", "redop", "root", "time_us", "algbw_gbps", "busbw_gbps", "wrong"]


def test_every_collective_has_the_columns_and_factors_of_nccl_tests(lab):
    outcome = lab(
        "workload=collectives",
        *QUICK,
        "world_size=3",
        "workload.op=all",
        "workload.dtype=[bfloat16,int8]",
        "workload.root=2",
    ).passed()
    rows = outcome.result["tables"]["collectives"]
    factors = {"all_reduce": 4 / 3, "broadcast": 1, "send_recv": 1}
    shared = dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all"), 2 / 3)
    assert len(rows) == 6 * 2 * 3 and {row["size_bytes"] for row in rows} == {48, 4800, 300 * 1024}
    for row in rows:
        assert list(row) == COLUMNS and row["wrong"] == 0
        itemsize = {"bfloat16": 2, "int8": 1}[row["type"]]
        assert row["size_bytes"] == row["count"] * itemsize * (3 if row["op"] in shared else 1)
        assert row["algbw_gbps"] == pytest.approx(row["size_bytes"] / 1e9 / (row["time_us"] / 1e6))
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * (factors | shared)[row["op"]])
        assert row["root"] == (2 if row["op"] == "broadcast" else -1)
        assert row["redop"] == ("sum" if "reduce" in row["op"] else "none")
    assert "busbw_gbps" in outcome.output and outcome.check("values_right")["passed"]


def test_a_wrong_element_fails_the_job_and_names_its_rank(lab):
    outcome = lab(*SPECIMENS, "workload=flawed_fleet", *QUICK, "workload.flips_bits=[1]", "workload.redop=max")
    assert outcome.code == 1 and [row["wrong"] for row in outcome.result["tables"]["collectives"]] == [1, 1, 1]
    assert "3 wrong elements on rank 1, first in all_reduce of 48 bytes" in outcome.check("values_right")["detail"]


def test_acceptance_ends_with_the_hosts_to_exclude(lab):
    flaws = ("workload.slow_network=2", "workload.slow_device=0", "expect.busbw_of_median_min=0.5")
    outcome = lab(*SPECIMENS, "workload=flawed_fleet", "workload.mode=acceptance", "world_size=3", *QUICK, *flaws)
    assert outcome.code == 1 and outcome.result["info"]["exclude_hosts"] == ["n0", "n2"]
    assert "the links of n2" in outcome.check("link_bandwidth")["detail"]
    assert "n0 (rank 0) at 1" in outcome.check("matmul_rate")["detail"]
    assert outcome.result["notes"][-1] == "Hosts to exclude: n0,n2" and len(outcome.table("links_rank0.csv")) == 3


def test_a_sound_host_is_accepted_until_a_floor_is_out_of_its_reach(lab):
    floors = ("expect.busbw_gbps_min=1e-6", "expect.transport=IB", "expect.tflops_min=1e-6,1e6")
    sound, weak = (job.result for job in lab("experiment=acceptance", *QUICK, *floors, "-m").jobs)
    assert (sound["status"], sound["notes"]) == ("passed", ["Hosts to exclude: none"])
    assert {check["name"] for check in sound["checks"] if check["passed"] is None} == {"transport"}
    assert weak["status"] == "failed" and weak["info"]["exclude_hosts"] == [weak["tables"]["devices"][0]["host"]]


def test_one_rank_runs_what_it_can_and_says_what_it_cannot(lab):
    result = lab("experiment=acceptance", *QUICK, "world_size=1", "workload.op=all").passed().result
    assert len({row["op"] for row in result["tables"]["collectives"]}) == 5 and "no other rank" in result["notes"][0]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("workload.op=allreduce", "all_reduce, all_gather"),
        ("workload.op=[]", "nothing to measure"),
        ("workload.min_bytes=lots", "is no size"),
        ("workload.min_bytes=0", "too small"),
        ("workload.min_bytes=0K", "is no size"),
        ("workload.max_bytes=8", "is less than workload.min_bytes=1K"),
        ("workload.root=2", "does not exist"),
        ("workload.mode=pairwise world_size=1", "needs a pair"),
        ("expect.tflops_min=-1", "too small"),
    ],
)
def test_bad_settings_are_refused(lab, overrides, expected):
    outcome = lab("workload=collectives", *overrides.split())
    assert outcome.code == 2 and expected in outcome.output
