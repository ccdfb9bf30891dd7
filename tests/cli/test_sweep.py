import os
import pty
import subprocess

import pytest
import yaml

from harness import SPECIMENS, TINY_REDUCER, call, start


def test_a_sweep_follows_hydras_layout_with_repeats_outermost(lab):
    sweep = lab(*TINY_REDUCER, "bucket_cap_mb=1,2", "-m", "repeat=0,1").passed()
    jobs = [job.json("job.json") for job in sweep.jobs]
    assert [(job["repeat"], job["bucket_cap_mb"]) for job in jobs] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert (
        "bucket_cap_mb=1,2" in yaml.safe_load((sweep.path / "multirun.yaml").read_text())["hydra"]["overrides"]["task"]
    )
    hydra = sweep.path / "1" / ".hydra"
    assert yaml.safe_load((hydra / "config.yaml").read_text())["bucket_cap_mb"] == 2
    assert "bucket_cap_mb=2" in yaml.safe_load((hydra / "overrides.yaml").read_text())
    assert yaml.safe_load((hydra / "hydra.yaml").read_text())["hydra"]["job"]["num"] == 1
    assert "time_per_sample_ms" in sweep.output.rpartition("Run folder")[2]  # it ends with the comparison


@pytest.mark.parametrize(
    ("overrides", "statuses", "code"),
    [
        ("workload.flaw=exception,none", ["failed", "passed"], 1),
        ("steps=0,2", ["invalid", "passed"], 2),
        ("precision=tf32,fp32", ["unsupported", "passed"], 0),
        ("precision=tf32 seed=1,2", ["unsupported", "unsupported"], 2),
        ("steps=0,2 workload.flaw=exception", ["invalid", "failed"], 1),
    ],
)
def test_every_job_of_a_sweep_gets_its_result(lab, overrides, statuses, code):
    sweep = lab(*SPECIMENS, "workload=specimen", *overrides.split(), "-m")
    assert [job.result["status"] for job in sweep.jobs] == statuses
    assert sweep.code == code
    assert all(job.result["error"] for job in sweep.jobs if job.result["status"] in ("invalid", "unsupported"))


def test_an_experiment_can_carry_its_sweep(lab):
    sweep = lab("experiment=unused_parameters", *TINY_REDUCER[1:], "-m")
    assert [job.result["status"] for job in sweep.jobs] == ["failed", "passed", "passed", "passed"]
    assert "No rank got a gradient for the parameter unused" in sweep.output
    assert sweep.jobs[2].json("logging_rank0.json")["unused_parameter_size"] == 65536


def test_results_are_never_overwritten(lab):
    first = lab(*TINY_REDUCER).passed()
    before = {path: path.read_bytes() for path in first.path.rglob("*") if path.is_file()}
    for arguments in ([f"hydra.run.dir={first.path}"], [f"hydra.sweep.dir={first.path}", "-m"]):
        code, output = call(*TINY_REDUCER, *arguments)
        assert code == 2 and "already holds results" in output
    assert before == {path: path.read_bytes() for path in first.path.rglob("*") if path.is_file()}


def test_jobs_that_would_share_a_subfolder_get_one_each(lab):
    sweep = lab(*TINY_REDUCER, "seed=1,2", "hydra.sweep.subdir=same", "-m").passed()
    assert sorted(path.parent.name for path in sweep.path.glob("*/result.json")) == ["same", "same-2"]


def test_an_output_root_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    code, output = call(f"output_root={tmp_path}/file")
    assert code == 2 and "Cannot write to" in output


def test_two_sweeps_run_at_once_from_a_folder_with_an_odd_name(tmp_path):
    folder = tmp_path / "é = [a b]"
    folder.mkdir()
    arguments = (*TINY_REDUCER, "device=cpu", "seed=1,2,3", "hydra.sweep.dir=outputs/${now:%Y}", "-m")
    processes = [start(*arguments, cwd=folder) for _ in range(2)]
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert [len(list(sweep.glob("*/result.json"))) for sweep in (folder / "outputs").iterdir()] == [3, 3]
    assert "\x1b" not in outputs[0] and "step 8/8" in outputs[0]


def test_a_terminal_gets_one_live_line(lab):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    arguments = (*SPECIMENS, "workload=specimen", "workload.flaw=slow")
    process, _ = lab.start(*arguments, stdout=theirs, stdin=subprocess.DEVNULL, env=environment)
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError):  # the end of a terminal's output
        while True:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert process.wait(60) == 0
    progress = screen.partition(b"PASSED")[0]
    assert progress.count(b"step ") > 3 and progress.count(b"\n") <= 1
