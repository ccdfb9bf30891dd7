import json
import shutil
import signal
import tarfile

import pytest
import yaml

from harness import FIXTURES, SPECIMENS, TINY_REDUCER, Outcome, call, wait_for

QUICK = (*TINY_REDUCER, "device=cpu", "steps=2", "warmup_steps=0")


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def test_an_interrupted_sweep_is_continued_and_a_running_one_is_not(lab):
    overrides = (*QUICK, "seed=1,2", "workload.backward_delay_ms=0,100", "-m")
    process, sweep = lab.start(*overrides)
    again = (*overrides, f"hydra.sweep.dir={sweep.path}", "skip_finished=true")
    try:
        wait_for((sweep.path / "1" / "env_rank0.json").exists)
        process.send_signal(signal.SIGSTOP)
        code, output = call(*again)
        assert code == 2 and "is still running" in output
    finally:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and f"skip_finished=true hydra.sweep.dir={sweep.path}" in output

    finished = contents(sweep.path / "0")
    continued = Outcome(*call(*again), sweep.path).passed()
    assert continued.output.count("Skipped") == 1 and finished == contents(sweep.path / "0")
    assert [job.result["status"] for job in continued.jobs] == ["passed"] * 4
    assert continued.jobs[3].result["label"].endswith("seed=2 workload.backward_delay_ms=100")
    with tarfile.open(sweep.path / "1.attempt1.tar") as archive:
        assert json.load(archive.extractfile("1/result.json"))["status"] == "interrupted"


def test_a_sweep_can_grow_and_keeps_its_failures(lab):
    job = (
        *SPECIMENS,
        "workload=specimen",
        "device=cpu",
        "steps=2",
        "label=hf_abcdefghijklmnopqrstuvwxyz01234567",
        "-m",
    )
    sweep = lab(*job, "workload.flaw=none,exception", "skip_finished=true")
    there = (*job, f"hydra.sweep.dir={sweep.path}")
    before = contents(sweep.path)
    code, output = call(*there, "workload.flaw=none")
    assert code == 2 and "skip_finished=true" in output
    assert call(*there, "skip_finished=true", "workload.flw=none,nan")[0] == 2 and before == contents(sweep.path)

    (sweep.path / "2").mkdir()
    (sweep.path / "2" / "job.json").touch()  # as a kill leaves it, just after the folder was claimed
    grown = Outcome(*call(*there, "skip_finished=true", "workload.flaw=exception,none", "repeat=0,1"), sweep.path)
    assert grown.code == 1 and grown.output.count("Skipped") == 2
    assert [job.result["status"] for job in grown.jobs] == ["passed", "failed", "failed", "passed"]
    groups = json.loads(call("compare", sweep.path, "--format=json")[1])["groups"]
    assert [len(group["folders"]) for group in groups] == [2, 2]


def test_continuing_needs_the_folder(tmp_path):
    code, output = call(f"output_root={tmp_path}", "skip_finished=true", "seed=1,2", "-m")
    assert code == 2 and "hydra.sweep.dir=" in output and not any(tmp_path.iterdir())


def test_the_optuna_sweeper_minimises_the_time_per_sample(lab):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper", reason="needs hydra-optuna-sweeper")
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.seed=1")
    overrides = (*QUICK, *search, "workload.backward_delay_ms=interval(0,30)", "bucket_cap_mb=choice(-1,1,2)", "-m")
    sweep = lab(*overrides)
    best = yaml.safe_load((sweep.path / "optimization_results.yaml").read_text())
    passed = [job for job in sweep.jobs if job.result["status"] == "passed"]
    assert len(sweep.jobs) == 5 and 1 < len(passed) < 5, sweep.output  # an invalid trial costs only itself
    quickest = max(passed, key=lambda job: job.result["metrics"]["samples_per_s"])
    assert best["best_value"] == 1e3 / quickest.result["metrics"]["samples_per_s"]
    delay_ms = quickest.json("job.json")["workload"]["backward_delay_ms"]
    assert best["best_params"]["workload.backward_delay_ms"] == delay_ms
    # With its seed, the sampler asks for the same jobs again.
    assert call(*overrides, f"hydra.sweep.dir={sweep.path}", "skip_finished=true")[1].count("Skipped") == 5


def test_a_released_run_is_the_same_job_as_todays_although_its_classes_have_moved(tmp_path):
    old, sweep = FIXTURES / "format_1" / "drill", tmp_path / "sweep"
    job = json.loads((old / "job.json").read_text())
    assert job["backend"]["_target_"] == "ddp_lab.backends.builtin.Auto" and "checkpoint_keep" not in job
    shutil.copytree(old, sweep / "0")
    (sweep / "multirun.yaml").touch()
    again = (*job["origin"]["overrides"], "checkpoint_keep=2,3", f"hydra.sweep.dir={sweep}", "skip_finished=true")
    continued = Outcome(*call(*again, "-m"), sweep).passed()
    assert continued.output.count("Skipped") == 1  # a newer key makes another job only where it leaves its default
    assert [run.json("job.json").get("checkpoint_keep") for run in continued.jobs] == [None, 3]

    code, output = call("compare", sweep / "1", "--baseline", FIXTURES / "format_1", "--format", "json")
    (today,) = (group for group in json.loads(output)["groups"] if group["folders"][0]["path"] == str(sweep / "1"))
    assert code == 0 and "workload=reducer" in today["baseline"] and today["change_percent"] is not None
