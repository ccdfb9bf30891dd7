"""Real sharded and split models, each with one flaw or none."""

import sys
from importlib.util import find_spec
from types import ModuleType
from unittest import mock

import pytest
from split_cases import CASES, check

from ddp_lab.core.runs.events import Digest, Issue
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.recorder import patches
from ddp_lab.recorder.adapters.deepspeed import DeepSpeed
from ddp_lab.recorder.imports import after_import
from harness import FIXTURES, WARM

DEEPER = ("fsdp repeats", "fsdp_and_tensor", "own_exchange", "own_shards batches", "zero skips")


@pytest.mark.parametrize("name", [name for name in CASES if name not in DEEPER])
def test_a_split_model_is_diagnosed(lab, name):
    check(lab, name, *WARM)


def test_a_collective_of_the_backward_pass_has_its_forward_line(lab):
    outcome = check(lab, "fsdp repeats", *WARM)
    issues = read_evidence(RunFolder(outcome.path)).ranks[0].journal.all(Issue)
    own = [issue for issue in issues if issue.module == "`layers.3`" and issue.step == 1]
    assert [(issue.role, issue.backward) for issue in own] == [
        ("parameters", False),
        ("parameters", True),
        ("gradient", True),
    ]
    assert len({issue.where for issue in own}) == 1
    assert "not checked: replicas (no parameter is known to be whole on two ranks)" in outcome.output


def test_tensor_parallelism_compares_no_shards_and_names_the_forward_pass(lab):
    outcome = check(lab, "own_shards batches", *WARM)
    assert "gain" not in outcome.result["findings"][0]["message"]
    issues = read_evidence(RunFolder(outcome.path)).ranks[0].journal.all(Issue)
    own = [issue for issue in issues if issue.step == 1 and (issue.module or "").startswith("`layers.3.")]
    assert [(issue.module, issue.backward) for issue in own] == [("`layers.3.2`", False), ("`layers.3.0`", True)]
    assert own[0].where == own[1].where


def test_parameters_that_may_be_shards_are_shown_as_not_compared(lab):
    coverage = check(lab, "own_exchange", *WARM).result["coverage"]
    assert "replicas" in coverage["checked"]
    assert coverage["not_checked"]["some_replicas"].startswith("norm.weight, norm.bias")


def test_a_healthy_mesh_is_covered(lab):
    coverage = check(lab, "fsdp_and_tensor", *WARM).passed().result["coverage"]
    assert coverage["checked"] == ["collectives", "non_finite", "replicas", "duplicate_data", "stragglers"]
    assert list(coverage["not_checked"]) == ["gradient_sync"]


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs the extra deepspeed")
def test_deepspeed_has_one_step_an_update_and_replicas_below_stage_3(lab):
    outcome = check(lab, "zero skips", *WARM)
    journal = read_evidence(RunFolder(outcome.path)).ranks[0].journal
    (line,) = {issue.where for issue in journal.all(Issue) if issue.role == "gradient"}
    assert "= engine(" in (FIXTURES / "scripts" / "split.py").read_text().splitlines()[int(line.split(":")[-1]) - 1]
    digests = journal.all(Digest)
    assert len(outcome.steps()) == 11 and digests and all(digest.step < 8 for digest in digests)


def test_a_version_without_the_expected_names_is_left_alone():
    module = ModuleType(DeepSpeed.modules[0])
    module.DeepSpeedZeroOptimizer, module.DeepSpeedEngine = mock.Mock(), type("Engine", (), {"forward": print})
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        patches._framework_imported(DeepSpeed, module.__name__)
    assert module.DeepSpeedEngine.forward is print and "__init__" not in vars(module.DeepSpeedEngine)


def test_the_recording_outlives_an_adapter_that_fails(lab):
    result = lab("watch", *WARM, "--", FIXTURES / "scripts" / "split.py", "other_version").passed().result
    assert result["notes"] == [] and "collectives" in result["coverage"]["checked"]
    assert "duplicate_data" in result["coverage"]["not_checked"]


def test_a_framework_is_not_imported_for_its_adapter(tmp_path, monkeypatch):
    (tmp_path / "some_framework.py").write_text("READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    after_import("some_framework", lambda: seen.append(sys.modules["some_framework"].READY))
    assert "some_framework" not in sys.modules
    __import__("some_framework")
    assert seen == [True]
