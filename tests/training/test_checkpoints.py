import json
import os
import shutil
import zlib

import pytest
import torch

from harness import FIXTURES, SPECIMENS

STEPS = ("warmup_steps=1", "steps=7")
RESUMABLE = (*SPECIMENS, "workload=resumable", *STEPS)
MLP = ("workload=mlp", "world_size=3", "bucket_cap_mb=0.01", *STEPS)


def course(outcome, start=0):
    """As the floats are written in full, equal means bit-equal."""
    return [(s["step"], s["loss"], s["grad_norm"], s.get("loss_scale")) for s in outcome.steps() if s["step"] >= start]


def checkpoint(outcome, step):
    return outcome.path / "checkpoints" / f"step_{step:08d}"


def weights(outcome, step=8):
    state = torch.load(checkpoint(outcome, step) / "state.pt", weights_only=True)["model"]
    return {name: tensor.tolist() for name, tensor in state.items()}


@pytest.fixture(scope="module")
def saved(module_lab):
    return module_lab(*RESUMABLE, "checkpoint_every=2", "checkpoint_keep=3").passed()


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved.path, tmp_path / "a copy")


@pytest.mark.parametrize(
    ("job", "step"),
    [
        # From three ranks on, the order of the additions shows, and with it DDP's buckets.
        (MLP, 1),
        ((*MLP, "static_graph=true", "grad_accum=2", "gradient_as_bucket_view=true", "precision=bf16"), 4),
        ((*MLP, "comm_hook=powersgd", "log_buckets=true"), 4),
        ((*MLP, "workload.add_unused=true", "find_unused_parameters=true", "max_grad_norm=0.5"), 4),
        ((*RESUMABLE, "precision=fp16_mixed", "grad_accum=2"), 5),
        (("workload=sft", "workload.learning_rate=0.01", *STEPS), 3),  # its input is prepared ahead
        ((*RESUMABLE, "workload.schedule=sequence"), 3),
        ((*RESUMABLE, "workload.schedule=one_cycle", "precision=fp16_mixed", "grad_accum=2"), 5),
    ],
    ids=["buckets", "static_graph", "powersgd", "unused", "scaler", "sft", "scheduler", "skipping_scheduler"],
)
def test_a_resumed_job_is_bit_equal(lab, job, step):
    straight = lab(*job, "checkpoint_every=1", "checkpoint_keep=null").passed()
    resumed = lab(*job, "checkpoint_every=100", f"resume_from={checkpoint(straight, step)}").passed()
    assert course(resumed) == course(straight, step) and len(course(resumed)) == 8 - step
    assert weights(resumed) == weights(straight)
    assert resumed.result["metrics"]["resumed_at_step"] == step and not resumed.result["notes"]
    assert resumed.check("gradient_matches")["passed"] is (None if "comm_hook=powersgd" in job else True)
    if "precision=fp16_mixed" in job:
        assert resumed.steps()[0]["loss_scale"] < straight.steps()[0]["loss_scale"]


def test_saving_changes_nothing_and_a_finished_job_can_be_extended(lab, saved):
    assert sorted(os.listdir(saved.path / "checkpoints")) == ["step_00000004", "step_00000006", "step_00000008"]
    longer = lab(*RESUMABLE, "steps=10").passed()
    extended = lab(*RESUMABLE, "steps=10", f"resume_from={saved.path}", "profile=torch").passed()
    assert course(saved) + course(extended) == course(longer)
    unsure = extended.check("schedule_resumed")  # this workload sets its learning rate by hand
    assert unsure["passed"] is None and "may not be exact" in unsure["detail"]
    assert (extended.path / "traces" / "trace_rank0.json").exists()


def test_a_job_with_nothing_left_says_so(lab, saved):
    outcome = lab(*RESUMABLE, f"resume_from={saved.path}").passed()
    assert "none was left" in outcome.result["notes"][0] and outcome.check("replicas_equal")["passed"]
    check = outcome.check("gradient_matches")
    assert check["passed"] is None and "resumed after its last update" in check["detail"]


def test_a_changed_learning_rate_applies_and_is_named(lab, saved):
    outcome = lab(*RESUMABLE, f"resume_from={checkpoint(saved, 6)}", "workload.learning_rate=0", "checkpoint_every=9")
    assert "workload.learning_rate=0 (was 0.01)" in outcome.passed().result["notes"][0]
    assert "not exact: the learning rate of step 6 is 0, and was 0.00531441" in outcome.result["notes"][1]
    assert weights(outcome)["0.weight"] == weights(saved, 6)["0.weight"]


def rates(outcome):
    return [step["learning_rate"] for step in outcome.steps()]


def test_a_scheduler_steps_once_an_update_unless_that_is_skipped(lab):
    outcome = lab(*RESUMABLE, "workload.schedule=linear", "grad_accum=2", "precision=fp16_mixed").passed()
    skipped = [step["skipped"] for step in outcome.steps()]
    assert True in skipped and False in skipped[:-1]
    assert rates(outcome) == pytest.approx([0.01 * (1 - skipped[:step].count(False) / 8) for step in range(8)])


@pytest.mark.parametrize(
    ("schedule", "step", "change", "words"),
    [
        ("linear", 4, "steps=11", "the learning rate of step 4 is 0.00666666667, and was 0.005"),
        ("linear", 4, "workload.learning_rate=0.02", "the learning rate of step 4 is 0.01, and was 0.005"),
        ("sequence", 2, "steps=11", "the scheduler is not that of the checkpoint's job"),
    ],
)
def test_another_schedule_applies_and_is_not_exact(lab, schedule, step, change, words):
    job = (*RESUMABLE, f"workload.schedule={schedule}")
    first = lab(*job, "checkpoint_every=2", "checkpoint_keep=null").passed()
    resumed = lab(*job, change, f"resume_from={checkpoint(first, step)}").passed()
    assert rates(resumed) == rates(lab(*job, change).passed())[step:]
    assert f"The resume is not exact: {words}" in resumed.result["notes"][-1]


def test_a_scheduler_that_the_workload_steps_is_refused_and_resumes_once_it_is_returned(lab):
    first = lab(*RESUMABLE, "workload.schedule=hidden", "checkpoint_every=4").passed()
    assert "no job of it can resume" in first.result["notes"][0]
    refused = lab(*RESUMABLE, "workload.schedule=hidden", f"resume_from={checkpoint(first, 4)}")
    assert refused.code == 2 and "return (optimizer, scheduler)" in refused.result["error"]
    mended = lab(*RESUMABLE, "workload.schedule=linear", f"resume_from={checkpoint(first, 4)}").passed()
    assert course(mended) == course(first, 4) and "not exact" not in mended.output


def test_data_that_does_not_repeat_is_reported(lab):
    first = lab(*RESUMABLE, "workload.flaw=unseeded", "checkpoint_every=4").passed()
    second = lab(*RESUMABLE, "workload.flaw=unseeded", f"resume_from={checkpoint(first, 4)}").passed()
    assert "not exact: on ranks 0, 1 the batches of step 3" in second.result["notes"][0]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("grad_accum=2", "was written with grad_accum=1"),
        ("precision=bf16", "Use precision=fp32"),
        ("workload.width=8", "another model: 0.weight is [16, 8] there and [8, 8] here"),
        ("workload.optimizer=SGD", "another optimizer: AdamW there and SGD here"),
        ("steps=3", "Use steps=8 or more"),
    ],
)
def test_another_job_is_refused(lab, saved, override, words):
    outcome = lab(*RESUMABLE, f"resume_from={saved.path}", override)
    assert outcome.code == 2 and words in outcome.result["error"], outcome.output


def test_damaged_checkpoints_are_passed_over_with_a_note(lab, saved, copy):
    newest, older = (copy / "checkpoints" / f"step_0000000{step}" / "state.pt" for step in (8, 6))
    os.truncate(newest, 100)
    data = bytearray(older.read_bytes())
    data[len(data) // 2] ^= 1
    older.write_bytes(data)
    outcome = lab(*RESUMABLE, f"resume_from={copy}").passed()
    assert course(outcome) == course(saved, 4)
    assert all(words in outcome.result["notes"][0] for words in ("100 bytes", "checksum", "older step_00000004"))


def test_pickled_code_is_not_run(lab, copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy / "checkpoints" / "step_00000008"
    torch.save({"model": Payload()}, folder / "state.pt")
    data, manifest = (folder / "state.pt").read_bytes(), json.loads((folder / "checkpoint.json").read_text())
    manifest |= {"state_bytes": len(data), "state_crc32": zlib.crc32(data)}
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    outcome = lab(*RESUMABLE, f"resume_from={copy}")
    assert outcome.code == 2 and "could run any code" in outcome.output
    assert not (tmp_path / "ran").exists()


def test_a_state_that_could_not_be_loaded_is_refused_at_the_first_save(lab):
    outcome = lab(*RESUMABLE, "workload.flaw=pickled_state", "checkpoint_every=1")
    assert outcome.code == 2 and "PosixPath" in outcome.result["error"]


@pytest.mark.parametrize(("flaw", "words"), [("nan", "NaN"), ("drift", "weights differ"), ("numpy", "pickled code")])
def test_a_bad_state_never_pushes_out_a_good_one(lab, flaw, words):
    outcome = lab(*RESUMABLE, f"workload.flaw=late_{flaw}", "checkpoint_every=2", "verify=false")
    assert outcome.code == 1 and words in outcome.check("checkpoints_saved")["detail"]
    assert sorted(os.listdir(outcome.path / "checkpoints")) == ["step_00000002", "step_00000004"]


def test_powersgds_error_fits_only_its_own_buckets(lab):
    job = ("workload=mlp", "comm_hook=powersgd", *STEPS)
    first = lab(*job, "bucket_cap_mb=0.001", "checkpoint_every=8").passed()
    outcome = lab(*job, "steps=9", f"resume_from={first.path}")
    assert outcome.code == 2 and "Use bucket_cap_mb=0.001" in outcome.result["error"]


def test_a_full_disk_fails_the_check_but_not_the_training(lab):
    outcome = lab(*RESUMABLE, "workload.flaw=full_disk", "checkpoint_every=4")
    assert outcome.code == 1 and "No space left" in outcome.check("checkpoints_saved")["detail"]
    assert len(outcome.steps()) == 8 and os.listdir(outcome.path / "checkpoints") == []


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("checkpoint_1", "precision=fp16_mixed"),
        ("checkpoint_2/fsdp", "strategy=fsdp"),
        ("checkpoint_2/deepspeed", "strategy=deepspeed"),
    ],
)
def test_a_checkpoint_of_each_version_still_resumes(lab, name, setting):
    fixture = FIXTURES / name
    job = ("workload=mlp", "workload.width=4", setting, "warmup_steps=0", "steps=8")
    outcome = lab(*job, f"resume_from={fixture}").passed()
    expected = json.loads((fixture / "losses.json").read_text())
    assert [step["loss"] for step in outcome.steps()] == pytest.approx(expected, rel=5e-3)  # processors round apart
