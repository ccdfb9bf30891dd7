import json
import os
import re
import shutil
import subprocess
import sys

import numpy
import pytest
from plotly.graph_objects import Figure
from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

from ddp_lab.analysis.step_grid import read_grid
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.logged import add_logged
from harness import FIXTURES, TINY_REDUCER, call
from made_up_runs import around, write_ranks, write_repeats, write_run

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)
RUN_CHARTS = ["Step time per rank", "Waiting for peers", "Where each step goes", "Where each rank's time goes"]


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, folder, *arguments):
        code, output = call("report", *arguments, "-o", folder / "page.html")
        assert code == 0, output
        self.driver.get((folder / "page.html").as_uri())
        return self.drawn()

    def drawn(self):
        WebDriverWait(self.driver, 60, 0.05).until(lambda _: self.ask("document.body.dataset.drawn") == "yes")
        assert self.driver.get_log("browser") == []  # no error, and no request that the page's policy blocked
        assert self.ask("performance.getEntriesByType('resource').length") == 0
        assert self.ask("document.documentElement.scrollWidth <= innerWidth")
        return self

    def ask(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def texts(self, selector):
        return self.ask(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent.trim())")

    @property
    def sections(self):
        return self.ask("[...document.querySelectorAll('section')].map(node => node.id)")

    @property
    def charts(self):
        """The traces of each chart that can be seen, by its title."""
        plots = "[...document.querySelectorAll('.plot')].filter(p => p.offsetParent && p.querySelector('.main-svg'))"
        return dict(self.ask(f"{plots}.map(plot => [plot.ariaLabel, plot.data])"))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    chromium, chromedriver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*FLAGS.split(), "window-size=1280,900", f"user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        yield Page(driver)


@pytest.fixture(scope="module")
def drills(module_lab):
    return module_lab(*TINY_REDUCER, "fault=slow,slow_input", "fault.step=0", "steps=4", "warmup_steps=1", "-m").path


def figures_of(*arguments, folder):
    """Without a browser. plotly's own schema vouches for each."""
    assert call("report", *arguments, "-o", folder / "page.html")[0] == 0
    text = (folder / "page.html").read_text()
    found = re.findall(r'aria-label="([^"]*)"></div>\s*<script type="application/json">(.*?)</script>', text)
    return {title: Figure(json.loads(figure)) for title, figure in reversed(found)}, text


def test_a_real_straggler_is_seen_in_every_chart(page, drills, tmp_path):
    page.open(tmp_path, drills)
    assert page.sections == ["verdict", "findings", "matrices", "runs"]
    assert page.texts("h1") == ["Fault drills: 2 of 2 faults caught"]
    assert page.texts("#matrices tbody td")[1:6] == ["slow", "straggler", "straggler", "yes", "yes"]
    for index, culprit in enumerate(("compute", "input")):
        Select(page.driver.find_element("id", "run")).select_by_index(index)
        charts = page.drawn().charts
        assert list(charts) == [*RUN_CHARTS, "Buckets against backward", "Memory"]
        waiting, late = numpy.median(charts["Waiting for peers"][0]["z"], axis=1)
        assert 200 < waiting < 400 and late < 100  # the fault adds 300 ms on rank 1
        parts = {trace["name"]: trace["x"] for trace in charts["Where each rank's time goes"]}
        assert [max(parts, key=lambda name: parts[name][rank]) for rank in (0, 1)] == ["waiting for peers", culprit]


def test_the_comparison_comes_with_intervals_and_users_text_stays_text(page, tmp_path):
    label = "<b>x</b><a href='a'>%{x}</a>&amp;</script><!--"
    finding = {"kind": "crash", "severity": "error", "message": "<img src=a onerror=alert(1)>", "advice": label}
    sweep = write_repeats(tmp_path / "<i>", around(100), job={"label": label}, losses=[3, 2, 1])
    rows = [{"op": label, "size_bytes": 2**n, "type": "float32", "busbw_gbps": n / 10} for n in (10, 20)]
    write_repeats(sweep, around(120), job={"label": "b"}, losses=[3, 2, 2], result={"tables": {"collectives": rows}})
    write_repeats(sweep, [1], job={"label": "b"}, result={"status": "failed", "findings": [finding]})
    page.open(tmp_path, sweep)
    assert page.sections == ["verdict", "findings", "comparison", "runs", "loss", "bandwidth"]
    assert page.texts("h1") == ["1 of 11 runs failed"]
    assert page.texts("#verdict li") == ["b is worse: time_per_sample_ms rose by 20.0% (+18.3% to +21.7%)."]
    worse = page.charts["Change in time_per_sample_ms"][1]
    assert (worse["x"], worse["error_x"]["array"]) == (pytest.approx([20]), pytest.approx([1.68], abs=0.01))
    assert page.charts[label][0]["y"] == [1, 2]
    assert page.texts(".message") == [finding["message"]]
    assert all(label in page.texts(place) for place in ("td", ".ytick text", ".legendtext", "h3"))
    assert page.texts("main a, main img, main i") == []


def test_1024_ranks_stay_readable(page, tmp_path):
    charts = page.open(tmp_path, write_ranks(tmp_path / "big", 1024, 4, late_rank=700)).charts
    assert list(charts) == [*RUN_CHARTS, "Memory"] and max(map(len, charts.values())) <= 4
    waiting = charts["Waiting for peers"][0]
    assert [name for name, row in zip(waiting["y"], waiting["z"], strict=True) if max(row) < 20] == ["ranks 688-703"]
    assert "rank 700" in page.texts(".ytick text") and len(page.texts(".ytick")) < 50
    assert sum(map(len, page.texts("script[type]"))) < 20_000


@pytest.mark.parametrize("own_loop", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_step_is_split_into_its_parts(tmp_path, own_loop, passes):
    grid = read_grid(RunFolder(write_ranks(tmp_path / "run", 3, 5, late_rank=2, passes=passes, own_loop=own_loop)))
    compute = 52 if own_loop else 50.5
    expected = {"input": [2] * 3, "compute": [compute, compute, compute + 40], "waiting for peers": [40, 40, 0]}
    for name, parts in (expected | {"exposed communication": [10] * 3}).items():
        assert grid.parts[name].mean(axis=1) == pytest.approx(parts, abs=0.6)
    assert sum(grid.parts.values()) == pytest.approx(grid.fields["step_time_ms"]) and grid.steps == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("split", "waits"),
    [
        ("shards", {"waiting for peers": [40, 40, 0], "exposed communication": [10] * 3}),
        ("stages", {"waiting and exposed communication": [50, 50, 10]}),
    ],
)
def test_a_split_models_step_has_the_waits_that_were_timed(tmp_path, split, waits):
    parts = read_grid(RunFolder(write_ranks(tmp_path / "run", 3, 5, late_rank=2, split=split))).parts
    expected = {"input": [2] * 3, "compute": [52, 52, 92], **waits}
    assert {name: list(part.mean(axis=1)) for name, part in parts.items()} == {
        name: pytest.approx(times, abs=0.6) for name, times in expected.items()
    }


def test_own_metrics_and_phases_are_shown(tmp_path):
    run = write_ranks(tmp_path / "run", 2, 5, late_rank=1)
    for rank in range(2):
        add_logged(RunFolder(run).rank(rank), 4, "eval_loss", rank)
    figures, text = figures_of(run, folder=tmp_path)
    assert (figures["eval_loss"].data[0].x, figures["eval_loss"].data[0].y) == ((4,), (0.5,))
    assert "forward 20.0 ms, backward 80.5 ms" in text


def test_it_shows_only_what_the_runs_hold(drills, tmp_path):
    figures, text = figures_of(write_run(tmp_path / "bare"), folder=tmp_path)
    assert not figures and "Passed: reducer on 2 ranks, 100 ms a step" in text and 'id="findings"' not in text
    run = shutil.copytree(drills / "0", tmp_path / "copy", ignore=shutil.ignore_patterns("journal", "buckets_*"))
    figures = figures_of(run, folder=tmp_path)[0]
    assert not {"Waiting for peers", "Buckets against backward"} & set(figures)
    assert figures["Where each step goes"].data[-1].name == "waiting and exposed communication"


def test_the_page_says_which_checks_covered_a_run(drills, tmp_path):
    for runs, count in ((drills / "0", 1), (drills, 2)):
        assert figures_of(runs, folder=tmp_path)[1].count("The diagnosis checked: collectives") == count


def test_released_runs_are_drawn_with_their_buckets_times(tmp_path):
    assert "Waiting for peers" in figures_of(FIXTURES / "format_1" / "watch", folder=tmp_path)[0]
    timeline = figures_of(FIXTURES / "format_1" / "drill", folder=tmp_path)[0]["Buckets against backward"]
    bars = {trace.name: (trace.base[0], trace.base[0] + trace.x[0]) for trace in timeline.data}
    assert list(bars) == ["input", "forward", "backward", "exposed"]
    assert bars["backward"][1] == pytest.approx(bars["exposed"][0], abs=1e-3)
    logs = "".join(path.read_text() for path in (FIXTURES / "format_1" / "drill").glob("buckets_*"))
    assert ",{:.0f},{:.0f},".format(*(1e3 * ms for ms in bars["exposed"])) in logs


def test_a_gate_scaling_and_a_conformance_matrix(tmp_path):
    for size, time in ((2, 100), (4, 125)):
        write_repeats(tmp_path / "sizes", around(time), job={"world_size": size})
    figures, text = figures_of(tmp_path / "sizes", "--gate", 5, "--metric", "step_time_ms_mean", folder=tmp_path)
    assert "<h1>Gate failed</h1>" in text and figures["Scaling efficiency"].data[0].y == (100, 80)
    for name, passed in (("fp32", True), ("bf16", False)):
        job = {"precision": {"_name_": name}, "origin": {"experiment": "ddp_conformance"}}
        checks = [{"name": "gradient_matches", "passed": passed, "detail": "off by half"}]
        write_run(tmp_path / "matrix" / name, job=job, result={"checks": checks})
    text = figures_of(tmp_path / "matrix", folder=tmp_path)[1]
    assert 'id="verdict" data-tone="failed"' in text and 'data-tone="failed" title="off by half"' in text


def test_many_runs_and_steps_make_a_small_page_and_a_damaged_run_a_warning(tmp_path):
    write_run(tmp_path / "runs" / "0", losses=range(5000))
    for seed in range(1, 60):
        write_run(tmp_path / "runs" / str(seed), 100 + seed, job={"seed": seed}, losses=[1, 2])
    (tmp_path / "runs" / "1" / "exit_rank0.json").write_text('{"time": 1, "code": 0, "stopped_at": "soon"}')
    shutil.copytree(FIXTURES / "format_1" / "drill" / "journal", tmp_path / "runs" / "1" / "journal")
    figures, text = figures_of(tmp_path / "runs", folder=tmp_path)
    assert max(len(trace.x) for figure in figures.values() for trace in figure.data) < 1000
    assert "Of 60 groups, these are the 40" in text and "runs/1 cannot be drawn" in text


def test_where_the_page_is_written(tmp_path):
    run = write_run(tmp_path / "run")
    code = "import sys; from ddp_lab.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", run], check=True, timeout=60)
    assert (run / "report.html").read_text().lstrip().startswith("<!doctype html>")
    for target, words in ((run / "job.json", "left alone"), (run / "job.json" / "a.html", "Cannot write")):
        code, output = call("report", run, "-o", target)
        assert code == 2 and words in output
    assert call("report", tmp_path / "absent")[0] == 2 and not (tmp_path / "absent").exists()
    assert json.loads((run / "job.json").read_text())["world_size"] == 2
