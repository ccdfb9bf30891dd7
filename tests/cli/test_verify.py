import json
import runpy

import pytest

from ddp_lab.core.runs.folder import RunFolder
from harness import FIXTURES, WARM, call

PLAIN, FRAMEWORKS = FIXTURES / "verify" / "plain.py", FIXTURES / "verify" / "frameworks.py"
FAULTS = runpy.run_path(FIXTURES / "verify" / "cases.py")["FAULTS"]
ONE_OF_EACH = """divided_twice shard_clip one_unreduced stale_optimizer no_broadcast warm_up step_schedule weight_decay
averaged_weights"""


@pytest.fixture
def verify(lab):
    return lambda words, *keys: lab("verify", *WARM, "steps=3", "hang_timeout_s=60", *keys, "--", PLAIN, *words.split())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("word", ONE_OF_EACH.split())
def test_a_fault_is_found_with_its_cause_and_pattern(verify, word):
    run = verify(f"{word} faulty")
    assert (run.code, *run.first_finding("kind", "cause", "pattern")) == (1, "differs_from_reference", *FAULTS[word])


def test_it_works_under_another_launcher(lab):
    run = lab("verify", "launcher=torchrun", "steps=1", "--", PLAIN, "masked_mean", "faulty")
    assert (run.result["launcher"], *run.first_finding("pattern")) == ("torchrun", "unequal_terms")


def test_diagnose_and_report_read_a_verification(verify):
    run = verify("masked_mean faulty")
    assert run.first_finding("step", "pattern") == (0, "unequal_terms") and "all 9 parameters" in run.output
    code, output = call("diagnose", run.path, "--format", "json")
    assert (code, json.loads(output)["findings"]) == (1, run.result["findings"])
    assert call("report", run.path)[0] == 0
    assert "Gradient error against the noise" in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ("masked_mean augment workers=1 batch_norm unseeded two_optimizers epochs", ["steps=4"]),
        ("accumulation_by_world fp16 step_schedule", []),
        ("fsdp1_flat whole_batches", []),
        ("averaged_weights bf16", []),  # Adam turns one rounded sign into a whole step
        ("tensor_parallel bf16_weights warm_up scaled_rate", []),
        ("stream", ["reference.args=[stream,batch=8]"]),
        (
            "shard_clip accumulation=2",
            ["world_size=4", "reference.world_size=2", "reference.args='shard_clip batch=9'"],
        ),
    ],
)
def test_a_healthy_script_passes(verify, words, keys):
    run = verify(words, *keys).passed()
    assert run.check("matches_reference")["passed"] and not run.result["findings"]


def test_a_rate_that_is_scaled_on_purpose_is_adopted(verify):
    assert "learning rate is 2 times the reference's" in " ".join(verify("scaled_rate").passed().result["notes"])


def test_with_a_chosen_reference_other_batches_are_a_fault(verify):
    run = verify("stream faulty", "reference.args=stream batch=8")
    assert (run.code, *run.first_finding("cause")) == (1, "data")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("noise", f"plain.py:{PLAIN.read_text().partition('# the draw')[0].count(chr(10)) + 1},"),
        ("stream", "Give reference.args"),
        ("memory", "Use a larger reference.world_size"),
        ("counted_schedule", "derives its rates from the world size"),
        ("fixed_divisor", "looks like a rank's batch size"),
    ],
)
def test_what_cannot_be_compared_is_neither_a_pass_nor_a_fault(verify, words, reason):
    run = verify(words)
    assert (run.code, run.result["status"], call("diagnose", run.path)[0]) == (3, "inconclusive", 3)
    assert reason in run.check("matches_reference")["detail"]
    assert "differs_from_reference" not in run.output


def test_a_crash_gets_the_ordinary_diagnosis(verify):
    run = verify("crash")
    assert (run.code, *run.first_finding("kind", "ranks")) == (1, "crash", [1])
    assert not (run.path / "reference").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["world_size=1", "--", PLAIN], "both would be the same job"),
        (["reference.world_size=0", "--", PLAIN], "reference.world_size=0"),
        (["reference.size=2", "--", PLAIN], "reference.size"),
        (["reference.python=/no/python", "--", PLAIN], "/no/python is not a program"),
        (["reference.args='a", "--", PLAIN], "cannot be split"),
        (["workload.sandbox=false", "--", PLAIN], "verify sets workload.sandbox itself"),
        (["-m", "--", PLAIN], "takes one job"),
        (["--", "sh", "run.sh"], "Give it the script itself"),
    ],
)
def test_refusals(lab, arguments, message):
    run = lab("verify", *arguments)
    assert run.code == 2 and message in run.output and not run.path.exists()


def test_a_folder_with_the_users_files_is_refused(tmp_path):
    (tmp_path / "checkpoint.pt").touch()
    code, output = call("verify", f"hydra.run.dir={tmp_path}", "--", PLAIN)
    assert (code, [path.name for path in tmp_path.iterdir()]) == (2, ["checkpoint.pt"]) and "not empty" in output


def test_tune_leaves_a_checkpoint_as_it_was(lab, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    (work / "checkpoint.pt").write_text("mine")
    monkeypatch.chdir(work)
    run = lab("tune", *WARM, "--repeats", "0", "--", PLAIN, "save").passed()
    assert contents(work) == {work / "checkpoint.pt": b"mine"}
    RunFolder(run.path / "probe").add_unguarded_host("node7")
    assert "node7" in call("tune", run.path)[1]


def test_trainer_resumes_saves_and_rotates_and_the_checkpoints_stay(lab, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    lab("watch", "world_size=1", "--", FRAMEWORKS, "trainer", "fp32", "save", "max_steps=2").passed()
    before = contents(work)
    assert work / "trained" / "checkpoint-2" / "model.safetensors" in before
    run = lab("verify", "steps=4", "--", FRAMEWORKS, "trainer", "fp32", "save", "resume").passed()
    assert contents(work) == before and not list(run.path.rglob("sandbox"))
