import dataclasses

import pytest

from ddp_lab.analysis.compare.matrix import conformance_matrix
from ddp_lab.analysis.runs import read_runs
from ddp_lab.cli.display import Display
from ddp_lab.cli.sweep_summary import conclude_sweep
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Check, Finding, Result

MATCHES = Check("gradient_matches", True, "fine")
ENVIRONMENT = Check("environment", True, "fine")


class Sweep:
    def __init__(self, path):
        self.path, self.results = path, []

    def add(self, checks, status="passed", *, experiment="ddp_conformance", fields=None, result=None, **keys):
        folder = RunFolder(self.path / str(len(list(self.path.iterdir()))))
        folder.path.mkdir()
        groups = {"workload": "mlp", "precision": "fp32", "launcher": "local"}
        options = {group: {"_name_": keys.pop(group, default)} for group, default in groups.items()}
        if options["workload"]["_name_"] == "trainer":
            options["workload"]["check"] = keys.pop("check", "all")
        folder.write_job({"world_size": 2, **options, **keys, "origin": {"experiment": experiment}})
        for rank in range(2) if fields else ():
            folder.rank(rank).write_json("env", {"pid": len(self.results), **fields(rank)})
        if status is not None:
            base = Result(status, "", 2, "gloo", "", "", device="cpu", checks=checks)
            self.results.append(dataclasses.replace(base, **result or {}))
            folder.write_result(self.results[-1])

    @property
    def matrix(self):
        return conformance_matrix(read_runs([self.path])[0])

    def verdicts(self):
        return {
            tuple(row.values.values()): {column: cell.verdict for column, cell in row.cells.items()}
            for row in self.matrix.rows
        }

    def exit_status(self):
        return conclude_sweep(Display(), self.path, self.results)


@pytest.fixture
def sweep(tmp_path):
    return Sweep(tmp_path)


def test_options_are_rows_and_precisions_columns(sweep, capsys):
    crash = Finding("crash", "error", "Rank 1 died.")
    sweep.add([MATCHES], comm_hook="none")
    sweep.add([], "failed", comm_hook="none", precision="bf16", result={"findings": [crash]})
    sweep.add([], "unsupported", comm_hook="bf16", result={"error": "Only on NCCL."})
    sweep.add([], None, comm_hook="bf16", precision="bf16")
    assert sweep.matrix.keys == ["comm_hook"]
    assert sweep.verdicts() == {
        ("none",): {"fp32": "passed", "bf16": "failed"},
        ("bf16",): {"fp32": "unsupported", "bf16": "unfinished"},
    }
    assert sweep.exit_status() == 1
    output = capsys.readouterr().out
    assert "FAILED" in output and "failed: crash: Rank 1 died. (run 1)" in output
    assert "1 passed, 1 unsupported, 1 unfinished, 1 failed." in output


def test_an_unsupported_combination_is_no_failure(sweep):
    sweep.add([MATCHES], comm_hook="none")
    sweep.add([], "unsupported", comm_hook="bf16")
    assert sweep.exit_status() == 0


@pytest.mark.parametrize("checks", [[], [Check("gradient_matches", None, "Not checked.")]])
def test_a_job_that_compared_no_gradient_has_not_passed(sweep, checks):
    sweep.add(checks)
    assert sweep.verdicts() == {("mlp",): {"fp32": "not checked"}}
    assert sweep.matrix.tally == "1 not checked."


def test_the_worst_repeat_stands_for_all(sweep):
    for repeat, status in enumerate(["passed", "failed", "passed"]):
        sweep.add([MATCHES], status, repeat=repeat)
    assert [(cell.verdict, cell.run) for cell in sweep.matrix.cells] == [("failed", "1")]


def test_other_sweeps_have_no_matrix(sweep):
    sweep.add([MATCHES], experiment="bucket_study")
    assert sweep.matrix is None


def test_trainers_checks_are_columns(sweep):
    sweep.add([ENVIRONMENT, Check("resume", False, "differs")], "failed", workload="trainer")
    sweep.add([], "unsupported", workload="trainer", check="training", precision="fp16_mixed")
    assert sweep.verdicts() == {
        ("fp32",): {"environment": "passed", "resume": "failed"},
        ("fp16_mixed",): {"training": "unsupported"},
    }
    assert sweep.matrix.checks == []


@pytest.mark.parametrize(
    ("fields", "passed", "words", "status"),
    [
        (lambda rank: {"env_rank": rank, "env_master_port": 2}, True, "under torchrun, accelerate", 0),
        (lambda rank: {"env_rank": 0}, False, "rank 1 has env_rank=1 under torchrun and 0 under accelerate", 1),
        (lambda rank: {"env_rank": rank, "args_n_gpu": 1}, False, "args_n_gpu=null under torchrun", 1),
        (None, None, "no environment to compare", 0),
    ],
)
def test_launchers_must_agree_on_all_but_the_rendezvous(sweep, capsys, fields, passed, words, status):
    common = {"workload": "trainer", "check": "environment"}
    sweep.add([ENVIRONMENT], launcher="torchrun", fields=lambda r: {"env_rank": r, "env_master_port": 1}, **common)
    sweep.add([ENVIRONMENT], launcher="accelerate", fields=fields, **common)
    assert [(check.name, check.passed) for check in sweep.matrix.checks] == [("launchers_agree", passed)]
    assert sweep.exit_status() == status
    assert words in capsys.readouterr().out


def test_a_pass_that_needs_a_way_round_torch_says_so(sweep):
    sweep.add([MATCHES], static_graph=True, no_sync=True, grad_accum=1)
    assert sweep.matrix.remarks == []
    sweep.add([MATCHES], static_graph=True, no_sync=True, grad_accum=3)
    assert ["torch alone fails" in remark for remark in sweep.matrix.remarks] == [True]
