import pytest

from harness import FIXTURES

FLAWED = ("--config-dir", FIXTURES / "ulysses", "workload=flawed", "steps=1", "warmup_steps=0")
UNTIMED = "workload.sizes_kib=[]"
FAULTY_RANKS = {  # of two, and of four
    "capability": (0, 3),
    "configuration": (1, 0),
    "allocation": (1, 3),
    "post_registration": (0, 3),
    "post_dev_comm": (1, 0),
    "teardown": (0, 3),
    "capacity": (0, 3),
    "capture": (0, 3),
    "layout": (1, 0),
    "lifecycle": (0, 3),
}


def verdicts(run):
    return {check["name"]: check["passed"] for check in run.result["checks"]}


def test_all_twenty_faults_are_survived(lab):
    sweep = lab("experiment=ulysses_faults", "-m").passed()
    cases = [
        (stage, rank, size) for stage, ranks in FAULTY_RANKS.items() for rank, size in zip(ranks, (2, 4), strict=True)
    ]
    for job, (stage, rank, world_size) in zip(sweep.jobs, cases, strict=True):
        names = ["equals_base", "round_trip", "all_unarmed"]
        names += ["rearms" if stage in ("capacity", "capture", "layout") else "stays_disabled"]
        names += ["armed_first"] if stage in ("teardown", "lifecycle") else []
        assert verdicts(job) == dict.fromkeys(names, True)
        assert job.check("all_unarmed")["detail"].endswith(f" on rank {rank})")  # rank 0 knows who objected
        drill = job.result["drill"]
        assert drill["fired"] and drill["caught"] and job.result["precision"] == "bf16"
        assert drill["fault"] == f"fast_path ({stage}, rank {rank} of {world_size})"
    assert "20 of 20" in sweep.output


def test_without_a_fault_the_fast_path_is_used_and_both_are_timed(lab):
    run = lab("workload=ulysses", "workload.sizes_kib=[192,1024]", "steps=3").passed()
    assert verdicts(run) == dict.fromkeys(["equals_base", "round_trip", "all_armed", "timed_fast_path"], True)
    metrics = run.result["metrics"]
    assert metrics["vote_us"] > 0 and metrics["step_time_ms_median"] > 0 and len(run.steps()) == 6
    for size in (192, 1024):
        base, fast, copy = (metrics[f"{name}_{size}kib_us"] for name in ("base", "fast", "copy"))
        assert copy > 0 and metrics[f"speedup_{size}kib"] == pytest.approx(base / fast, abs=0.01)


def test_switched_off_only_the_base_path_is_timed(lab):
    run = lab("workload=ulysses", "workload.fast_path=off", "workload.sizes_kib=[192]", "steps=1").passed()
    assert verdicts(run) == dict.fromkeys(["equals_base", "round_trip", "all_unarmed", "stays_disabled"], True)
    assert "base_192kib_us" in run.result["metrics"] and "fast_192kib_us" not in run.result["metrics"]


def test_without_the_agreement_the_group_splits_and_is_diagnosed(lab):
    run = lab(*FLAWED, "workload.flaw=no_agreement", "fault=fast_path", "fault.stage=layout", "hang_timeout_s=2")
    finding = run.result["findings"][0]
    assert run.code == 1 and run.json("supervisor.json")["reason"] == "hung" and not run.result["drill"]["caught"]
    # Rank 1 has fallen back alone, and rank 0 waits for it on the fast path.
    assert (finding["kind"], finding["ranks"]) == ("stall", [0])
    assert any("all_to_all_single" in line and "waiting for rank 0" in line for line in finding["evidence"])


@pytest.mark.parametrize(
    ("flaw", "overrides", "failed"),
    [
        ("one_wrong_bit", UNTIMED, {"equals_base", "round_trip"}),
        ("reuses_its_output", UNTIMED, {"equals_base"}),
        ("never_grows_large", f"{UNTIMED} workload.sequence=128", {"all_armed"}),
        ("never_grows_large", "workload.sizes_kib=[1024,192]", {"timed_fast_path"}),
        ("never_grows_large", "workload.sequence=256 fault=fast_path fault.stage=teardown", {"armed_first"}),
        ("keeps_its_window", "fault=fast_path fault.stage=post_registration", {"all_unarmed", "stays_disabled"}),
        ("forgets_it_was_disabled", "fault=fast_path fault.stage=allocation", {"stays_disabled"}),
        ("gives_up_after_one_call", "fault=fast_path fault.stage=capacity", {"rearms"}),
    ],
)
def test_each_check_finds_its_bug(lab, flaw, overrides, failed):
    run = lab(*FLAWED, f"workload.flaw={flaw}", *overrides.split())
    assert run.code == 1 and {name for name, passed in verdicts(run).items() if not passed} == failed


@pytest.mark.parametrize("fault", ["none", "fast_path"])
def test_across_hosts_the_job_is_unsupported(lab, fault):
    run = lab(*FLAWED, "workload.flaw=two_hosts", f"fault={fault}")
    assert (run.code, run.result["status"]) == (2, "unsupported") and "are on 2 hosts" in run.result["error"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("world_size=3", "workload.heads=8 cannot be divided among world_size=3"),
        ("workload.sizes_kib=[0]", "is too small"),
        ("workload.max_window_mib=1", "Use 17 or more"),
        ("fault=fast_path fault.rank=2", "fault.rank=2 does not exist"),
        ("fault=fast_path world_size=1", "shows only between ranks"),
        ("fault=fast_path fault.stage=alloc", "Use one of capability"),
        ("fault=fast_path workload.fast_path=off", "has nothing to strike"),
        ("fault=kill", "needs the lab's training loop"),
    ],
)
def test_a_job_that_makes_no_sense_is_refused(lab, overrides, words):
    run = lab("workload=ulysses", *overrides.split())
    assert run.code == 2 and words in run.output


def test_the_fault_needs_its_workload(lab):
    run = lab("workload=reducer", "fault=fast_path")
    assert run.code == 2 and "needs workload=ulysses" in run.output
