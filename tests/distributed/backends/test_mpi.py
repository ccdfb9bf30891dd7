import importlib.util
import shutil
from types import SimpleNamespace

import pytest
import torch

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.core.runs.events import Done, Issue
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.distributed.backends.mpi import Mpi, library
from ddp_lab.launch.size_guard import SizeGuard
from ddp_lab.training.precision import Precision
from harness import FIXTURES, call

CONFORMANCE = ("--config-dir", FIXTURES / "mpi", "workload=conformance")
CASES = 14


def on_mpi(program):
    if shutil.which(program) is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip(f"needs {program} and mpi4py")
    return "launcher=mpirun", f"mpirun.program={program}", "backend=mpi"


def test_every_collective_is_right_on_mpich_and_is_recorded(lab):
    outcome = lab(*CONFORMANCE, *on_mpi("mpirun.mpich")).passed()
    result = outcome.result
    assert (result["backend"], result["info"]["mpi_implementation"], len(result["checks"])) == ("mpi", "mpi4py", CASES)
    assert outcome.json("env_rank1.json")["versions"]["mpi"].startswith("MPICH ")
    journal = read_evidence(RunFolder(outcome.path)).ranks[0].journal
    issues = journal.all(Issue)
    assert {issue.op for issue in issues} == {
        *("all_reduce", "reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv"),
        *("gather_into_tensor", "all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
        *("all_to_all", "all_to_all_single", "all_to_all_single_uneven"),
    }
    assert issues[0][3:7] == ("all_reduce", "7x11", "float32", "sum") and "mpi_conformance.py:" in issues[0].where
    assert {(issue.group, issue.seq) for issue in issues if issue.op in ("send", "recv") or issue is issues[-1]} <= {
        (done.group, done.seq) for done in journal.all(Done)
    }


def test_large_messages_are_split_on_open_mpi_and_a_wait_times_out(lab):
    """A call with a count above max_count raises, so this passes only if all of them are split."""
    settings = ("world_size=3", "backend.max_count=64", "workload.stalls_at_the_end=true")
    outcome = lab(*CONFORMANCE, *on_mpi("mpirun.openmpi"), *settings)
    first = outcome.result["findings"][0]
    assert len(outcome.result["checks"]) == CASES and outcome.result["info"]["mpi_library"].startswith("Open MPI ")
    assert (first["kind"], first["ranks"]) == ("stall", [1]), outcome.output
    assert any("barrier timed out after 3 s" in log.read_text() for log in outcome.path.glob("log_rank*.txt"))


def test_acceptance_measures_every_operation(lab):
    sizes = ("workload.op=all", "workload.max_bytes=4K", "steps=2", "warmup_steps=1")
    result = lab("experiment=acceptance", *sizes, *on_mpi("mpirun.openmpi")).passed().result
    assert any(row.get("op") == "send_recv" for rows in result["tables"].values() for row in rows), result["tables"]


def test_ddp_trains_in_bf16_and_its_own_reductions_are_diagnosed(lab):
    fault = ("fault=skip_backward", "fault.rank=1", "fault.step=4")
    outcome = lab("workload=mlp", "precision=bf16", *on_mpi("mpirun.openmpi"), *fault).passed()
    result = outcome.result
    assert result["drill"]["caught"] and "gradient all_reduce of bfloat16" in result["findings"][0]["message"]
    norms = [[step["grad_norm"] for step in outcome.steps(rank)[:4]] for rank in (0, 1)]
    assert norms[0] == norms[1] and len(set(norms[0])) == 4


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("launcher=local", "Use launcher=mpirun"),
        ("launcher=torchrun", "Use launcher=mpirun"),
        ("launcher=mpirun backend.implementation=native precision=bf16", "precision=bf16 sends 16-bit floats"),
        ("launcher=mpirun backend.implementation=native comm_hook=fp16", "comm_hook=fp16 sends 16-bit floats"),
        ("backend.max_count=4e9", "too large"),
    ],
)
def test_what_mpi_cannot_run_is_refused_beforehand(lab, overrides, expected):
    outcome = lab("backend=mpi", *overrides.split())
    assert outcome.code == 2 and expected in outcome.output and not outcome.path.exists()


def test_ranks_that_no_mpi_launcher_started_are_refused():
    library.require_launcher(RankInfo(0, 2, 0, 2), {"PMIX_RANK": "0"})
    with pytest.raises(InvalidInput, match="no MPI launcher"):
        library.require_launcher(RankInfo(0, 2, 0, 2), {"SLURM_PROCID": "0"})


@pytest.mark.parametrize(
    ("implementation", "has_native", "has_mpi4py", "dtype", "expected"),
    [
        ("auto", True, True, "float32", True),
        ("auto", True, True, "bfloat16", False),
        ("auto", False, True, "float32", False),
        ("mpi4py", True, True, "float32", False),
        ("auto", True, False, "bfloat16", "16-bit floats.*pip install"),
        ("auto", False, False, "float32", "built without MPI.*pip install"),
        ("native", False, True, "float32", "needs a torch built with MPI"),
        ("mpi4py", True, False, "float32", "mpi4py is missing"),
    ],
)
def test_the_choice_of_implementation(monkeypatch, implementation, has_native, has_mpi4py, dtype, expected):
    monkeypatch.setattr(torch.distributed, "is_mpi_available", lambda: has_native)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _name: has_mpi4py or None)
    job = SimpleNamespace(precision=SimpleNamespace(name=dtype, build=lambda: Precision(dtype)), comm_hook=None)
    if isinstance(expected, bool):
        assert Mpi(implementation)._is_native(job) == expected
    else:
        with pytest.raises(Unsupported, match=expected):
            Mpi(implementation)._is_native(job)


def test_the_native_path_refuses_a_model_that_it_cannot_count():
    guard, model = SizeGuard(library.MAX_COUNT), torch.nn.Linear(2**16, 2**15, bias=False, device="meta")
    with pytest.raises(Unsupported, match="2,147,483,648 trained parameters"):
        guard.model_wrapped(model)
    guard.model_wrapped(model.requires_grad_(False))


def test_the_reference_study_on_mpi_differs_only_in_launcher_and_backend():
    plain, mpi = (call(f"experiment={name}", "--cfg", "job") for name in ("sft_gsm8k", "sft_gsm8k_mpi"))
    assert mpi == call("experiment=sft_gsm8k", "launcher=mpirun", "backend=mpi", "--cfg", "job") != plain
