import json
import re

import pytest
import transformers
from PIL import Image

from ddp_lab.workloads.vlm.processors import load_config, load_processor
from ddp_lab.workloads.vlm.settings import VlmSettings
from harness import FIXTURES

VLM = ("workload=vlm", "grad_accum=2")
TEXT_ONLY = ("workload.assignment=text_only", "workload.freeze_vision=false")


@pytest.fixture
def charts(tmp_path):
    """Makes a folder in ChartQA's layout, and returns the override for it."""

    def make(sizes=((60, 40), (400, 90), (50, 50), (500, 400), (40, 70), (90, 420))):
        (tmp_path / "charts/png").mkdir(parents=True)
        for index, size in enumerate(sizes):
            Image.radial_gradient("L").rotate(index).resize(size).save(tmp_path / f"charts/png/{index}.png")
        rows = [{"imgname": f"{i}.png", "query": f"{i}?", "label": "7" * (i + 1)} for i in range(len(sizes))]
        (tmp_path / "charts/test.json").write_text(json.dumps(rows))
        return f"workload.dataset={tmp_path / 'charts'}"

    return make


@pytest.fixture(scope="module")
def default(module_lab):
    return module_lab("workload=vlm").passed()


def test_the_default_is_skewed_chunked_and_right(default):
    metrics, info = default.result["metrics"], default.result["info"]
    assert (metrics["max_patches_rank0"], metrics["max_patches_rank1"]) == (17, 2)
    assert (metrics["total_steps"], metrics["global_batch_samples"]) == (2, 8 * 2 * 2)
    assert (info["default_chunk_size"], info["chunk_size"], info["forwards_per_backward"]) == (1, 1, 2)
    assert (info["attention"], info["patches_rank1"]) == ("sdpa", [2, 2])
    assert metrics["trainable_parameter_count"] < metrics["parameter_count"]
    passed = {check["name"] for check in default.result["checks"] if check["passed"]}
    assert passed >= {"rank_skew", "patch_counts", "replicas_equal", "gradient_matches", "chunks_match"}
    for name in ("patches", "input_shape", "compute_ms", "wait_ms", "memory_peak_mib"):
        assert f"{name}_rank0" in default.output and f"{name}_rank1" in default.output


def test_rank_0_is_a_straggler_because_of_its_batch(default):
    (finding,) = (finding for finding in default.result["findings"] if finding["kind"] == "straggler")
    assert (finding["ranks"], finding["cause"]) == ([0], "heavier_batch")
    assert default.result["metrics"]["wait_ms_rank1"] > default.result["metrics"]["wait_ms_rank0"] == 0


@pytest.mark.parametrize("loss", ["probe", "answer"])
def test_neither_the_dealing_nor_the_chunks_change_the_update(lab, charts, loss):
    common = (*VLM, charts(), f"workload.loss={loss}", "workload.learning_rate=1e-3", "workload.freeze_vision=false")
    one, *others = (
        lab(*common, *overrides.split()).passed()
        for overrides in (
            "world_size=1 workload.assignment=balanced workload.samples_per_rank=6 workload.chunk_size=6",
            "world_size=3 workload.chunk_size=0",
            "workload.assignment=random workload.samples_per_rank=3 workload.chunk_size=2"
            " workload.gradient_checkpointing=true",
        )
    )
    assert [run.result["info"]["forwards_per_backward"] for run in (one, *others)] == [1, 2, 2]
    for run in others:
        for found, expected in zip(run.steps(), one.steps(), strict=True):
            assert (found["loss"], found["grad_norm"]) == pytest.approx(
                (expected["loss"], expected["grad_norm"]), rel=1e-3
            )


def test_balancing_evens_the_patches_out(lab, charts):
    data = charts([(500, 400), (450, 420), (50, 50), (60, 40)])
    sweep = lab(*VLM, data, "workload.assignment=skewed,balanced", "verify=false", "-m").passed()
    patches = [[job.result["info"][f"patches_rank{rank}"] for rank in range(2)] for job in sweep.jobs]
    assert patches == [[[5, 5], [2, 2]], [[5, 2], [5, 2]]]


def test_a_rank_without_images_leaves_the_tower_unused(lab, charts):
    run = lab(*VLM, charts(), *TEXT_ONLY, "find_unused_parameters=false")
    finding = run.result["findings"][0]
    assert (run.code, finding["kind"], finding["ranks"], finding["step"]) == (1, "unused_parameters", [1], 0)
    assert "vision_tower" in finding["message"]


def test_and_passes_when_ddp_looks_for_unused_parameters(lab, charts):
    run = lab(*VLM, charts(), *TEXT_ONLY).passed()
    assert run.check("gradient_matches")["passed"] and run.result["metrics"]["max_patches_rank1"] == 0
    assert re.fullmatch(r"2x\d+", run.result["info"]["input_shape_rank1"])  # both rows in one chunk


def test_equal_images_fail_closed(lab, charts):
    run = lab(*VLM, charts([(50, 50)] * 4))
    assert (run.code, run.result["status"], run.check("rank_skew")["passed"]) == (2, "invalid", False)
    assert "2 on rank 0 and 2 on the other ranks" in run.result["error"]
    assert not run.result["findings"] and not list(run.path.glob("metrics_rank*"))


def test_one_ranks_truncated_image_stops_all_with_its_row(lab, charts, tmp_path):
    data, image = charts(), tmp_path / "charts/png/2.png"  # rank 1's
    image.write_bytes(image.read_bytes()[:200])
    run = lab(*VLM, data)
    assert run.code == 2 and "test.json, row 3: the image" in run.result["error"]
    assert not run.result["findings"] and "Traceback" not in run.output


def test_the_filter_decides_what_is_ranked(lab, charts, tmp_path):
    (tmp_path / "teacher.csv").write_text("index,correct\n0,1\n1,1\n2,1\n3,0\n4,1\n")
    run = lab(*VLM, charts(), f"workload.filter_file={tmp_path / 'teacher.csv'}", "verify=false").passed()
    metrics = run.result["metrics"]
    assert (metrics["dataset_rows"], metrics["rejected_rows"], metrics["unjudged_rows"]) == (4, 1, 1)
    assert [(row["row"][-5:], row["patches"]) for row in run.table("rows_rank0.csv")] == [
        ("row 5", "2"),
        ("row 2", "3"),
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("world_size=1", "sets one rank against the others, but world_size=1"),
        ("workload.chunk_size=4", "chunk_size=4 is larger than the batch of 2. Use 1 or 2, or null for the default."),
        ("workload.chunk_size=-1", "chunk_size=-1 is too small"),
        ("workload.loss=mse", "Use one of probe, answer"),
        ("workload.model=./nowhere", "does not exist"),
        ("workload.filter_column=right", "drawn charts cannot be filtered"),
        ("workload.filter_key=id", "needs a workload.filter_file"),
        ("workload.dataset=org/name workload.filter_file=none.csv", "filter_file=none.csv does not exist"),
    ],
)
def test_a_bad_config_starts_no_rank(lab, overrides, message):
    run = lab("workload=vlm", *overrides.split())
    assert run.code == 2 and message in run.output
    assert not list(run.path.glob("log_rank*"))


def test_too_few_rows_are_refused(lab, charts):
    run = lab(*VLM, charts(), "workload.samples_per_rank=4")
    assert run.code == 2 and "needs 8 different rows" in run.result["error"]


def flawed(name):
    return "--config-dir", FIXTURES / "vlm", *VLM, f"workload._target_=flawed_vlms.{name}"


def test_a_chunk_with_other_pixels_fails_the_job(lab, charts):
    run = lab(*flawed("WrongPixels"), charts())
    assert (run.code, run.check("chunks_match")["passed"], run.check("gradient_matches")["passed"]) == (1, False, True)


def test_the_traces_last_line_names_the_chunk_that_killed_the_rank(lab, charts):
    run = lab(*flawed("Killed"), charts(), "workload.trace_chunks=true", "workload.sync_each_chunk=true")
    assert (run.result["findings"][0]["kind"], run.result["findings"][0]["ranks"]) == ("crash", [0])
    lines = run.table("chunks_rank0.csv")
    assert [(line["step"], line["micro_step"], line["chunk"], line["event"]) for line in lines[:8]] == [
        ("0", micro_step, chunk, event) for micro_step in "01" for chunk in "01" for event in ("enter", "exit")
    ]
    assert [line["patches"] for line in lines[:4]] == ["3", "3", "5", "5"]
    assert [lines[-1][name] for name in ("step", "micro_step", "chunk", "event")] == ["1", "0", "1", "enter"]
    assert float(lines[-1]["memory_resident_mib"]) > 0


def test_a_saved_model_loads_and_the_checks_stay_out_of_the_trace(lab, charts, tmp_path):
    folder, tiny = tmp_path / "model", VlmSettings()
    transformers.AutoModelForImageTextToText.from_config(load_config(tiny)).save_pretrained(folder)
    load_processor(tiny).save_pretrained(folder)
    options = ("workload.local_files_only=true", "workload.trace_chunks=true", "precision=bf16")
    # With every rank on images, a trainable tower needs no search for unused parameters.
    training = ("workload.freeze_vision=false", "find_unused_parameters=false")
    run = lab(*VLM, charts(), f"workload.model={folder}", *options, *training).passed()
    assert run.result["info"]["model"] == str(folder) and run.check("chunks_match")["passed"]
    assert len(run.table("chunks_rank0.csv")) == 2 * 2 * 2 * 2  # steps, micro-steps, chunks and events


def test_a_model_without_images_is_refused(lab, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path / "llama")
    run = lab(*VLM, f"workload.model={tmp_path / 'llama'}")
    assert run.code == 2 and "a llama model takes no images" in run.result["error"]
