import typing
from importlib.metadata import version

import pytest

from ddp_lab.workloads.trainer import CheckName
from harness import SPECIMENS

CHECKS = set(typing.get_args(CheckName)) - {"all"}
KNOWN_BUGS = ("eval_padded_loss", "eval_classifier_loss")
# On CPU ranks that release cannot load its own optimizer state, and the lab must say so.
BROKEN = {"resume"} if version("transformers").startswith("5.17.") else set()


def verdicts(outcome):
    return {check["name"]: check["passed"] for check in outcome.result["checks"]}


def lines_logged(outcome, ranks):
    return [(outcome.path / f"log_rank{rank}.txt").read_text().count("Running training") for rank in range(ranks)]


@pytest.fixture(scope="module")
def three_ranks(module_lab):
    return module_lab("workload=trainer", "world_size=3", "seed=7", "log_level=error", "log_level_replica=debug")


def test_every_check_passes_and_every_control_fails_it(three_ranks):
    result, sound = three_ranks.result, CHECKS - BROKEN
    assert three_ranks.code == bool(BROKEN), three_ranks.output
    assert verdicts(three_ranks) == dict.fromkeys(sound, True) | dict.fromkeys([*KNOWN_BUGS, *BROKEN], False)
    assert {(row["check"], row["caught"]) for row in result["tables"]["controls"]} == {(name, "yes") for name in sound}
    assert [finding["kind"] for finding in result["findings"] if finding["kind"] != "oversubscribed"] == []
    assert len(three_ranks.steps(2)) == 23 and result["metrics"]["loss_last"] < 1
    assert not list(three_ranks.path.glob("scratch*"))


def test_the_librarys_wrong_losses_are_shown_as_wrong(three_ranks):
    assert [check["name"] for check in three_ranks.result["checks"] if check["known_bug"]] == list(KNOWN_BUGS)
    assert all(f"KNOWN BUG {name}" in three_ranks.output for name in KNOWN_BUGS) and not three_ranks.result["notes"]
    assert "is 3 times one process's" in three_ranks.check("eval_classifier_loss")["detail"]


def test_the_matrix_shows_a_known_bug_as_neither_passed_nor_failed(lab):
    sweep = lab("workload=trainer", "workload.check=eval", "-m").passed()
    assert "1 passed, 2 known bug." in sweep.output


def test_each_rank_records_its_environment_by_source(three_ranks):
    env = three_ranks.json("env_rank2.json")
    assert env["rank"] == env["env_rank"] == env["args_process_index"] == env["accelerator_process_index"] == 2
    assert (env["accelerator_distributed_type"], env["trainer_is_fsdp_enabled"]) == ("MULTI_CPU", False)
    assert "accelerate" in env["versions"]


def test_the_labs_log_levels_are_trainers(three_ranks):
    assert lines_logged(three_ranks, 3) == [0, 1, 1]
    assert "the lab logs 2 and Trainer 2" in three_ranks.check("log_level")["detail"]


def test_the_broken_variants_fail_every_check(lab):
    outcome = lab("workload=trainer", "workload.control=true")
    assert outcome.code == 1 and verdicts(outcome) == dict.fromkeys(CHECKS, False)
    assert all(outcome.check(name)["detail"].startswith("With ") for name in CHECKS - BROKEN)  # none by an exception
    assert "evaluate of 1 gave [0, 0, 0, 0]" in outcome.check("eval_order")["detail"]


def test_a_wrong_a_raising_and_a_blind_check_hide_no_other(lab):
    outcome = lab(*SPECIMENS, "workload=broken_trainer", "workload.flaw=several")
    assert outcome.code == 1
    failed = dict.fromkeys(("worker_seed", "eval_order", *KNOWN_BUGS, "environment"), False)
    assert verdicts(outcome) == failed | {"eval": True, "grad_accumulation": True}
    assert "rank 0 worker 0 and rank 1 worker 0 drew the same" in outcome.check("worker_seed")["detail"]
    assert "AttributeError: this method is gone" in outcome.check("eval_order")["detail"]
    assert not any(check["known_bug"] for check in outcome.result["checks"])  # these losses are wrong in new ways
    assert "blind: it also passes with a stale RANK" in outcome.check("environment")["detail"]


def test_an_exception_on_one_rank_says_which_checks_were_not_run(lab):
    outcome = lab(*SPECIMENS, "workload=broken_trainer", "workload.flaw=one_rank")
    assert outcome.code == 1
    not_run = dict.fromkeys(("eval_order", "eval", "environment", "grad_accumulation"))
    assert verdicts(outcome) == {"worker_seed": False} | not_run
    assert "workload.check=eval" in outcome.check("eval")["detail"]
    assert (outcome.result["findings"][0]["kind"], outcome.result["findings"][0]["ranks"]) == ("crash", [1])


def test_one_rank_cannot_pass_a_check_that_needs_two(lab):
    outcome = lab("workload=trainer", "workload.check=loss_averaging", "world_size=1").passed()
    assert verdicts(outcome) == {"loss_averaging": None}


@pytest.mark.slow
def test_the_experiment_covers_precisions_and_launchers(lab):
    cases = "+experiment/trainer_cases=fp16,bf16_mixed,fp16_mixed,torchrun,accelerate"
    sweep = lab("experiment=trainer_conformance", cases, "-m").passed()
    fp16, bf16_mixed, fp16_mixed, *launched = sweep.jobs
    assert "weights float16, products float16, gradients float16" in fp16.check("training")["detail"]
    assert "weights float32, products bfloat16, gradients float32" in bf16_mixed.check("training")["detail"]
    assert lines_logged(fp16, 2) == [1, 0]
    assert fp16_mixed.result["status"] == "unsupported" and not fp16_mixed.result["checks"]
    assert [job.result["launcher"] for job in launched] == ["torchrun", "accelerate"]
    assert "ok launchers_agree" in sweep.output and "4 passed, 1 unsupported." in sweep.output
