import json
import random
import shutil
import statistics
import tracemalloc

import numpy
import pytest

from ddp_lab.analysis import step_grid
from ddp_lab.analysis.conclusion import conclude
from ddp_lab.analysis.summary import summarise
from ddp_lab.core.runs.folder import RunFolder
from harness import FIXTURES
from made_up_runs import write_run, write_steps


def line(step, ms=10.0, **others):
    return {"step": step, "warmup": False, "step_time_ms": ms, "samples": 2, **others}


def peak_bytes(read, path, ranks):
    path.mkdir()
    job = json.loads((FIXTURES / "format_1" / "watch" / "job.json").read_text())
    RunFolder(path).write_job(job | {"world_size": ranks})
    lines = "".join(json.dumps(line(step)) + "\n" for step in range(4000))
    for rank in range(ranks):
        (path / f"metrics_rank{rank}.jsonl").write_text(lines)
    tracemalloc.start()
    try:
        read(RunFolder(path))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("read", [conclude, step_grid.read_grid])
def test_the_memory_for_the_steps_does_not_grow_with_the_ranks(read, tmp_path):
    few, many = (peak_bytes(read, tmp_path / str(ranks), ranks) for ranks in (32, 96))
    assert many < 1.3 * few


@pytest.mark.parametrize("name", ["drill", "watch"])
def test_a_released_run_is_concluded_to_the_figures_that_it_has(name, tmp_path):
    folder = RunFolder(shutil.copytree(FIXTURES / "format_1" / name, tmp_path / name))
    stored, again = folder.read_result().metrics, conclude(folder).metrics
    assert {name: again[name] for name in stored} == pytest.approx(stored)


@pytest.mark.parametrize("seed", range(20))
def test_the_summary_is_that_of_the_steps_that_all_ranks_have(seed, tmp_path):
    dice = random.Random(seed)
    times = [{step: dice.uniform(1, 9) for step in range(30) if dice.random() < 0.9} for _ in range(dice.randint(1, 5))]
    ranks = [[line(step, ms, input_ms=ms / 2, warmup=step < 3) for step, ms in own.items()] for own in times]
    slowest = [max(own[step] for own in times) for step in range(3, 30) if all(step in own for own in times)]
    metrics = summarise(write_steps(tmp_path, ranks))
    assert metrics["step_time_ms_median"] == pytest.approx(statistics.median(slowest))
    assert metrics["input_ms_median"] == pytest.approx(statistics.median(slowest) / 2)
    assert metrics["samples_per_s"] == pytest.approx(2e3 * len(times) / statistics.fmean(slowest))


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    "damage",
    ["null", "", "[1]", "\0\0\0", '{"step": 7, "step_ti', '{"step": "7", "step_time_ms": 1}', '{"step": 7}', "{}"],
)
def test_a_damaged_line_costs_only_itself(damage, place, tmp_path):
    (files,) = write_steps(tmp_path, [[]])
    lines = [json.dumps(line(0, 10.0)), json.dumps(line(1, 30.0))]
    lines.insert(place, damage)
    files.steps.write_text("\n".join([*lines, '{"step": 2, "step_time_ms": 9']))
    metrics = summarise([files])
    assert (metrics["total_steps"], metrics["step_time_ms_mean"], metrics["samples_per_s"]) == (2, 20, 100)


def test_a_skipped_step_counts_wherever_it_is(tmp_path):
    assert summarise(write_steps(tmp_path, [[line(0), line(1, skipped=True)]]))["skipped_steps"] == 1


def test_a_long_run_is_outlined_whole_and_its_end_is_in_detail(tmp_path, monkeypatch):
    monkeypatch.setattr(step_grid, "_MOST_CELLS", 300)
    ranks = [[line(step, 500.0 if (rank, step) == (1, 17) else 10.0) for step in range(2400)] for rank in range(3)]
    files = write_steps(write_run(tmp_path / "run"), ranks)
    grid = step_grid.read_grid(RunFolder(tmp_path / "run"))
    outline = grid.outlines["step_time_ms"]
    assert numpy.argwhere(outline.highest == 500).tolist() == [[1, 1]] and outline.steps[:2] == [0, 10]
    assert (grid.step_count, grid.steps, files[0].last_step()) == (2400, list(range(2300, 2400)), 2399)
