"""Every run folder that a release wrote must open whole. Never regenerate these fixtures; add a new version's."""

import dataclasses
import json

import pytest

import ddp_lab
from ddp_lab.analysis.conclusion import conclude
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import FORMAT_VERSION
from harness import FIXTURES, call


def test_todays_format_has_a_fixture():
    assert (FIXTURES / f"format_{FORMAT_VERSION}").is_dir()


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "step"),
    [("drill", "replica_divergence", [], 2), ("watch", "collective_mismatch", [0], 10)],
)
def test_format_1_is_diagnosed_and_concluded_as_it_was(name, kind, ranks, step):
    path = FIXTURES / "format_1" / name
    first = json.loads(call("diagnose", path, "--format", "json")[1])["findings"][0]
    assert (first["kind"], first["ranks"], first["step"]) == (kind, ranks, step)
    written, again = json.loads((path / "result.json").read_text()), dataclasses.asdict(conclude(RunFolder(path)))
    assert (again["status"], again["drill"]) == (written["status"], written["drill"])
    assert again["metrics"].items() >= written["metrics"].items()


def test_format_1_is_compared_and_loaded():
    assert call("compare", FIXTURES / "format_1")[0] == 0
    runs, steps = ddp_lab.load_runs(FIXTURES / "format_1")
    assert runs[["run", "workload", "status"]].values.tolist() == [
        ["drill", "reducer", "passed"],
        ["watch", "script", "failed"],
    ]
    assert steps.groupby("run").size().tolist() == [8, 30]
