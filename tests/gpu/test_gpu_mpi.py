import importlib.util
import itertools
import shutil

import pytest

from harness import FIXTURES, Lab

pytestmark = pytest.mark.gpu
needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")), reason="needs mpirun and mpi4py"
)
SFT = ("workload=sft", "launcher=mpirun", "steps=4", "warmup_steps=1", "workload.learning_rate=1e-3")


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


@needs_mpi
@pytest.mark.parametrize("cuda_aware", ["false", "null"])
def test_every_collective_is_right_with_a_gpus_tensors(lab, cuda_aware):
    settings = ("launcher=mpirun", "backend=mpi", f"backend.cuda_aware={cuda_aware}")
    info = lab("--config-dir", FIXTURES / "mpi", "workload=conformance", *settings).passed().result["info"]
    assert cuda_aware == "null" or info["mpi_gpu_tensors"] == "through pinned host memory"


@needs_mpi
def test_sft_under_mpirun_has_nccls_losses_on_mpi(lab):
    cases = list(itertools.product(("fp32", "bf16"), ("nccl", "mpi")))
    started = [lab.start(*SFT, f"precision={precision}", f"backend={backend}") for precision, backend in cases]
    losses = {}
    for case, (process, outcome) in zip(cases, started, strict=True):
        output = process.communicate(timeout=240)[0]
        assert process.returncode == 0 and outcome.result["backend"] == case[1], output
        losses[case] = [step["loss"] for step in outcome.steps()]
    assert losses["fp32", "mpi"] == pytest.approx(losses["fp32", "nccl"], rel=1e-4)
    assert losses["bf16", "mpi"] == pytest.approx(losses["bf16", "nccl"], rel=0.01)


def test_acceptance_sees_the_transport_that_nccl_chose(lab):
    sockets = ("env.NCCL_P2P_DISABLE=1", "env.NCCL_SHM_DISABLE=1", "env.NCCL_NET=Socket")
    settings = ("workload.op=all", "workload.max_bytes=4M", "steps=5", "expect.transport=Socket,IB")
    right, wrong = lab("experiment=acceptance", *sockets, *settings, "-m").jobs
    assert right.result["status"] == "passed" and right.check("transport")["passed"], right.output
    assert wrong.result["status"] == "failed" and "NET/Socket, not IB" in wrong.check("transport")["detail"]
    assert right.result["metrics"]["matmul_tflops_min"] > 5 and right.json("env_rank0.json")["versions"]["driver"]
