import os

import pytest

from harness import FIXTURES, Lab

pytestmark = pytest.mark.gpu
SCENARIOS = ("--config-dir", FIXTURES / "ulysses", "workload=scenarios", "hang_timeout_s=20")


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


def test_all_twenty_faults_are_survived_on_nccl(lab):
    results = [job.result for job in lab("experiment=ulysses_faults", "-m").passed().jobs]
    assert [(result["backend"], result["drill"]["caught"]) for result in results] == [("nccl", True)] * 20


def test_the_fast_path_is_used_and_timed_against_a_copy(lab):
    run = lab("workload=ulysses", "precision=bf16", "workload.sizes_kib=[1024]", "steps=3").passed()
    assert run.check("all_armed")["passed"] and run.result["metrics"]["copy_1024kib_us"] > 0
    shared = len({run.json(f"env_rank{rank}.json")["device_id"] for rank in range(2)}) == 1
    assert any("NVLink was not measured" in note for note in run.result["notes"]) == shared


# Several to a job, since starting one on a GPU takes seconds.
@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        pytest.param(
            "world_size=2",
            [
                "both_paths_equal_plain_slicing",
                "attention_and_its_gradients_equal_one_process",
                "results_outlive_later_calls_and_close",
                "a_window_from_inference_serves_training",
                "wrong_input_is_the_same_error_everywhere",
                "ranks_on_other_hosts_take_the_base_path",
                "any_faults_on_any_ranks_leave_the_group_whole",
            ],
            id="as_on_a_cpu",
        ),
        pytest.param(
            "world_size=2", ["busy_and_changing_streams_keep_their_order", "gpu_memory_comes_back"], id="cuda"
        ),
        pytest.param("world_size=2", ["a_real_graph_is_captured_and_replayed"], id="graph"),
        pytest.param("world_size=4", ["both_paths_equal_plain_slicing", "subgroups_work_side_by_side"], id="four"),
        pytest.param("backend=gloo", ["both_paths_equal_plain_slicing"], id="gloo"),
    ],
)
def test_on_every_rank(lab, overrides, names):
    run = lab(*SCENARIOS, overrides, f"workload.names=[{','.join(names)}]").passed()
    assert [check["name"] for check in run.result["checks"]] == names


def test_a_killed_rank_is_an_error_for_its_peer_and_leaves_nothing(lab):
    before = set(os.listdir("/dev/shm"))
    run = lab(*SCENARIOS, "workload.names=[rank_1_is_killed_between_its_vote_and_its_write]")
    assert [run.json(f"exit_rank{rank}.json")["code"] for rank in range(2)] == [1, -9]
    assert (run.result["findings"][0]["kind"], run.result["findings"][0]["ranks"]) == ("crash", [1])
    assert "rank 1 of the group died or left" in (run.path / "log_rank0.txt").read_text()
    assert set(os.listdir("/dev/shm")) <= before
