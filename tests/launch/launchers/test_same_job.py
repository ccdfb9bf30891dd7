"""One seeded job under every launcher, in a folder whose name a careless command line would break."""

import sys

import pytest

from harness import SPECIMENS, Lab

JOB = (*SPECIMENS, "workload=specimen", "seed=7")
WAYS = {
    "torchrun": (None, "launcher=torchrun"),
    "accelerate": (None, "launcher=accelerate"),
    "mpirun with gloo": ("mpich", "launcher=mpirun", "backend=gloo", "mpirun.program=mpirun.mpich"),
    "mpirun with MPI": ("open_mpi", "launcher=mpirun", "backend=mpi", "mpirun.program=mpirun.openmpi"),
    "slurm": ("slurm", "launcher=slurm"),
}


@pytest.fixture(scope="module")
def awkward_lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("runs") / 'it\'s "a" $$HOME; `dir`')


@pytest.fixture(scope="module")
def local(awkward_lab):
    return awkward_lab(*JOB).passed()


def assert_same(run, local, launcher):
    assert run.result["launcher"] == launcher
    assert [step["loss"] for step in run.steps()] == pytest.approx([step["loss"] for step in local.steps()], rel=1e-6)
    for rank in range(2):
        ours, theirs = run.json(f"env_rank{rank}.json"), local.json(f"env_rank{rank}.json")
        for field in ("rank", "local_rank", "world_size", "local_world_size", "device", "threads"):
            assert ours[field] == theirs[field], field
    assert {path.name for path in run.path.iterdir()} >= {path.name for path in local.path.iterdir()}


@pytest.mark.parametrize("way", WAYS)
def test_a_launcher_changes_nothing(awkward_lab, local, way, request, monkeypatch, tmp_path):
    needs, *overrides = WAYS[way]
    if needs:
        request.getfixturevalue(needs)
    # What a launcher around the lab leaves behind, and a default config that Accelerate must not read.
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_PORT", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate" / "default_config.yaml").write_text("distributed_type: DEEPSPEED\nnonsense: 1\n")
    assert_same(awkward_lab(*JOB, *overrides).passed(), local, overrides[0].removeprefix("launcher="))


def test_nor_does_the_users_own(tmp_path, local):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python")
    process, run = Lab(tmp_path).start(*JOB, "cluster=slurm", "backend=gloo", prefix=torchrun)
    assert_same(run.ended(process).passed(), local, "external")
    assert run.output.count("PASSED") == 1
