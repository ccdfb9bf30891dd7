import json

import pytest
import torch
from sft_options import ALL, PLAIN, assert_same_arithmetic, split

from ddp_lab.workloads.sft.shapes import SHAPES
from harness import Lab

pytestmark = pytest.mark.gpu
GRAPHS = (*PLAIN, *ALL, "workload.cuda_graphs=true")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("runs"), device="cuda")


def replayed(run):
    assert run.passed().result["metrics"]["cuda_graph_shapes"] and not run.result["notes"]
    return run


def model(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SHAPES["tiny"] | changes))
    return f"workload.model={folder}/config.json"


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16_mixed"])
def test_graphs_give_the_plain_steps_loss_and_gradients(lab, precision, world_size):
    plain = lab(*PLAIN, *split(1), f"precision={precision}").passed()
    overrides = (f"precision={precision}", "workload.forbid_waiting=true", "verify=true")
    run = replayed(lab(*GRAPHS, *split(world_size), *overrides))
    assert_same_arithmetic(run, plain)
    assert run.check("gradient_matches")["passed"] and run.result["metrics"]["cuda_graph_shapes"] > 1


@pytest.mark.parametrize("trial", ["capture", "packing"])
def test_no_rank_replays_graphs_when_one_cannot(lab, trial):
    run = lab(*GRAPHS, *split(2), f"workload.fails_on_rank_1={trial}", "verify=true", "timeout_s=60").passed()
    assert "on rank 1, it is out of memory" in run.result["notes"][0]
    assert "cuda_graph_shapes" not in run.result["metrics"] and run.check("gradient_matches")["passed"]


@pytest.mark.parametrize("world_size", [1, 2])
def test_compiled_layers_are_captured_before_the_first_step(lab, tmp_path, world_size):
    job = (model(tmp_path, model_type="qwen2"), "precision=bf16_mixed")  # which has biases
    run = replayed(lab(*GRAPHS, *split(world_size), *job, "compile=true", "verify=true"))
    assert_same_arithmetic(run, lab(*PLAIN, *split(1), *job).passed())
    assert run.check("gradient_matches")["passed"] and not any("compile_ms" in step for step in run.steps())
    assert run.result["metrics"]["gradients_in_place"] == 15  # seven matrices a layer, and the head
    assert run.result["metrics"]["varlen_attention"] == (torch.cuda.get_device_capability()[0] == 9)


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("bf16_mixed", ("static_graph=true", "log_buckets=true", "max_grad_norm=100")),
        ("bf16_mixed", ("workload.batch_size=2", "grad_accum=2", "no_sync=false")),
        ("fp16_mixed", ("find_unused_parameters=true",)),
    ],
    ids=["clipped", "accumulated", "scaled"],
)
def test_compiled_layers_give_the_same_under_other_settings(lab, precision, settings):
    run = replayed(lab(*GRAPHS, *split(2), f"precision={precision}", "compile=true", "verify=true", *settings))
    assert_same_arithmetic(run, lab(*PLAIN, *split(1), f"precision={precision}").passed())
    assert run.check("gradient_matches")["passed"]


def test_either_adamw_resumes_from_the_others_checkpoint(lab):
    job = (*GRAPHS, *split(1), "precision=bf16_mixed", "steps=4", "checkpoint_every=4")
    runs = {compile_: replayed(lab(*job, f"compile={compile_}")) for compile_ in (True, False)}
    for compile_, whole in runs.items():
        other = runs[not compile_].path / "checkpoints" / "step_00000004"
        rest = lab(*job, f"compile={compile_}", f"resume_from={other}").passed()
        assert [s["loss"] for s in rest.steps()] == pytest.approx([s["loss"] for s in whole.steps()[4:]], rel=1e-3)


@pytest.mark.parametrize(
    "setting", ["gradient_as_bucket_view=false", "no_sync=false", "static_graph=true", "find_unused_parameters=true"]
)
def test_accumulated_and_scaled_gradients_survive_the_next_replay(lab, setting):
    plain = lab(*PLAIN, *split(1), "precision=fp16_mixed").passed()
    overrides = ("precision=fp16_mixed", "workload.batch_size=2", "grad_accum=2", setting)
    assert_same_arithmetic(replayed(lab(*GRAPHS, *overrides)), plain)


def test_buckets_are_reduced_between_the_pieces_of_a_backward_pass(lab):
    run = lab(*GRAPHS, *split(2), "bucket_cap_mb=0.1", "profile=torch").passed()
    events = json.loads((run.path / "traces" / "trace_rank0.json").read_text())["traceEvents"]
    letters = {"cudaGraphLaunch": "g", "nccl:all_reduce": "r"}
    calls = [event for event in events if event.get("cat") in ("cuda_runtime", "user_annotation")]
    order = "".join(letters.get(event["name"], "") for event in sorted(calls, key=lambda event: event["ts"]))
    assert order.count("grg") >= 3


def test_dropout_is_drawn_anew_and_a_longer_job_resumes_exactly(lab, tmp_path):
    job = (*GRAPHS, *split(1), model(tmp_path, attention_dropout=0.3), "verify=true")
    whole, first = replayed(lab(*job, "steps=6")), replayed(lab(*job, "checkpoint_every=4"))
    rest = replayed(lab(*job, "steps=6", f"resume_from={first.path}"))
    assert whole.check("gradient_matches")["passed"]  # its replay draws the masks without a graph
    assert [step["loss"] for step in rest.steps()] == pytest.approx([s["loss"] for s in whole.steps()[4:]], rel=1e-5)


def test_the_graphs_memory_counts_for_the_peak(lab):
    job = (*GRAPHS, *split(1), "precision=bf16_mixed")
    runs = replayed(lab(*job)), lab(*job, "workload.cuda_graphs=false").passed()
    graphed, launched = (run.result["metrics"]["memory_peak_mib"] for run in runs)
    assert graphed >= launched


def test_what_cannot_be_captured_is_launched_and_says_so(lab, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # it reads the highest position
    for override, obstacle in (
        (model(tmp_path, rope_parameters=rope), "its pass makes the host wait for the GPU"),
        ("workload.padding=longest", "only packed batches"),
    ):
        run = lab(*GRAPHS, *split(1), override, "workload.share_prefix=false").passed()
        assert f"cannot take workload.cuda_graphs=true: {obstacle}" in run.result["notes"][0]
        assert "cuda_graph_shapes" not in run.result["metrics"]
