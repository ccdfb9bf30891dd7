"""The operation as a user calls it. What each rank asserts is in fixtures/ulysses/ulysses_scenarios/."""

import pytest

from harness import FIXTURES, shared_memory_files, wait_for

SCENARIOS = ("--config-dir", FIXTURES / "ulysses", "workload=scenarios", "hang_timeout_s=30")


@pytest.mark.parametrize(
    ("name", "world_size"),
    [
        *(("both_paths_equal_plain_slicing", world_size) for world_size in (1, 2, 3, 4)),
        ("attention_and_its_gradients_equal_one_process", 3),
        ("a_copy_of_a_model_shares_it", 2),
        ("second_derivatives_flow", 2),
        ("results_outlive_later_calls_and_close", 2),
        ("a_window_from_inference_serves_training", 2),
        ("it_runs_inside_a_compiled_function", 2),
        ("subgroups_work_side_by_side", 4),
        ("a_group_for_gpus_only_votes_through_a_twin", 3),
        ("wrong_input_is_the_same_error_everywhere", 3),
        ("the_window_grows_to_the_smallest_cap", 2),
        ("a_failed_write_costs_one_call", 3),
        ("running_out_of_files_at_any_point_is_survived", 3),
        ("ranks_on_other_hosts_take_the_base_path", 4),
        ("the_agreement_stands_alone", 3),
        *(("any_faults_on_any_ranks_leave_the_group_whole", world_size) for world_size in (2, 4)),
        ("a_silent_peer_is_an_error_after_the_timeout", 2),
        ("a_forked_child_does_not_hide_that_its_rank_left", 2),
    ],
)
def test_on_every_rank(lab, name, world_size):
    assert lab(*SCENARIOS, f"workload.names=[{name}]", f"world_size={world_size}").passed().check(name)["passed"]


def test_a_killed_rank_is_an_error_for_its_peers_and_leaves_nothing(lab):
    before = shared_memory_files()
    run = lab(*SCENARIOS, "workload.names=[rank_1_is_killed_between_its_vote_and_its_write]", "world_size=3")
    assert [run.json(f"exit_rank{rank}.json")["code"] for rank in range(3)] == [1, -9, 1]
    assert (run.result["findings"][0]["kind"], run.result["findings"][0]["ranks"]) == ("crash", [1])
    for rank in (0, 2):
        log = (run.path / f"log_rank{rank}.txt").read_text()
        assert "rank 1 of the group died or left" in log and "armed: False, mapped: 0" in log
    wait_for(lambda: shared_memory_files() <= before, timeout_s=30)


def test_a_rank_that_never_votes_is_the_one_blamed(lab):
    run = lab(*SCENARIOS[:-1], "hang_timeout_s=2", "workload.names=[rank_1_never_votes]", "world_size=3")
    assert (run.result["findings"][0]["kind"], run.result["findings"][0]["ranks"]) == ("stall", [1])
