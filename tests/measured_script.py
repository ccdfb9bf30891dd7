"""What a run of fixtures/scripts/measured.py must show, on any device."""

import json

import pytest

from harness import FIXTURES

MEASURED = FIXTURES / "scripts" / "measured.py"


def assert_figures(run, ranks):
    for rank in range(ranks):
        lines = run.steps(rank)[2:8]
        for line, expected in zip(lines, json.loads(run.said(rank))["lines"], strict=True):
            assert {name: line.get(name) for name in expected} == pytest.approx(expected, abs=1e-6)
        assert run.steps(rank)[0]["loss"] == pytest.approx(json.loads(run.said(rank))["first"])
        slow = lines[0]
        assert 95 < slow["forward_ms"] < slow["backward_ms"] > 190 and slow["optimizer_ms"] > 28
        assert slow["step_time_ms"] - slow["forward_ms"] - slow["backward_ms"] - slow["optimizer_ms"] > 28
    metrics = run.result["metrics"]
    assert metrics["loss_last"] == pytest.approx(sum(run.steps(rank)[-1]["loss"] for rank in range(ranks)) / ranks)
    assert (metrics["eval_loss"], metrics["only_first"], metrics["within"]) == (10 + (ranks - 1) / 2, 7, 1.5)
    assert "tokens_per_s" not in metrics  # not every step showed them
