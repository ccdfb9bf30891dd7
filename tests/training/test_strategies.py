import json
import os
import pickle
import shutil
import zlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ddp_lab.analysis.runs import read_runs
from ddp_lab.core.errors import InvalidInput
from ddp_lab.training.checkpoint.save import require_on_all_ranks
from harness import FIXTURES, SPECIMENS

OWN_SERVER = ("env.SHARDED=1",)  # so that no other test's ranks find DeepSpeed imported
COMMON = (*SPECIMENS, *OWN_SERVER, "warmup_steps=0", "grad_accum=2", "max_grad_norm=0.5")
MLP = (*COMMON, "workload=sharded_mlp", "steps=4")
SFT = (*COMMON, "workload=sharded_sft", "steps=3", "workload.learning_rate=1e-3")
ZERO = [f"deepspeed strategy.stage={stage}" for stage in (1, 2, 3)]


def under(strategy):
    return f"strategy={strategy}".split()


def course(outcome, start=0):
    return [value for step in outcome.steps() if step["step"] >= start for value in (step["loss"], step["grad_norm"])]


def second(outcome):
    return outcome.path / "checkpoints" / "step_00000002"


@pytest.fixture(scope="module")
def on_four_ranks(module_lab):
    return module_lab(*SFT, "world_size=4", "gradient_as_bucket_view=true").passed()


@pytest.mark.parametrize(
    ("strategy", "bytes_per_parameter"),
    [
        ("fsdp activation_checkpointing=true workload.padding=packed", 16 / 4),
        ("hsdp strategy.reshard_after_forward=false", 16 / 2),
        ("deepspeed", 4 + 16 / 4),  # it updates a copy of its part of the weights
    ],
)
def test_sft_has_ddps_losses_and_the_memory_of_the_theory(lab, on_four_ranks, strategy, bytes_per_parameter):
    run = lab(*SFT, "world_size=4", *under(strategy)).passed()
    assert course(run) == pytest.approx(course(on_four_ranks), rel=1e-4) and run.steps()[0]["grad_norm"] > 0.5
    assert run.check("gradient_matches")["passed"]
    assert run.check("replicas_equal")["passed"] is (None if strategy.startswith("fsdp") else True)
    assert [finding["kind"] for finding in run.result["findings"]] in ([], ["oversubscribed"])
    for metrics, expected in ((run.result["metrics"], bytes_per_parameter), (on_four_ranks.result["metrics"], 16)):
        assert metrics["model_state_mib"] * 2**20 / metrics["parameter_count"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "hsdp world_size=4", *ZERO])
def test_a_wrong_gradient_fails_the_check(lab, strategy):
    outcome = lab(*MLP, "steps=2", *under(strategy), "workload.flaw=heavier_rank")
    assert outcome.code == 1 and outcome.check("gradient_matches")["passed"] is False


@pytest.mark.parametrize(
    "strategy",
    [
        "fsdp precision=fp16_mixed workload.flaw=batch_norm",
        "fsdp precision=bf16 strategy.cpu_offload=true workload.flaw=no_blocks",
        "hsdp world_size=4 workload.add_unused=true find_unused_parameters=true workload.flaw=own_seed",
        "deepspeed workload.add_unused=true find_unused_parameters=true",
        "deepspeed strategy.stage=3 precision=bf16_mixed workload.flaw=batch_norm activation_checkpointing=true",
        "hsdp world_size=4 workload.flaw=skipped_block",
        "fsdp world_size=3 workload.flaw=tied_blocks",
        "fsdp precision=bf16_mixed workload.flaw=float32_buffer",
        "ddp activation_checkpointing=true",
    ],
)
def test_other_models_and_precisions_have_the_right_gradient(lab, strategy):
    assert lab(*MLP, *under(strategy)).passed().check("gradient_matches")["passed"]


def test_groups_that_train_nothing_leave_the_others_their_schedules(lab):
    ddp, zero = (lab(*MLP, *under(strategy), "workload.flaw=idle_groups").passed() for strategy in ("ddp", ZERO[1]))
    assert course(zero) == pytest.approx(course(ddp), rel=1e-5)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_unequal_images_train(lab, strategy):
    run = lab(*COMMON, "workload=sharded_vlm", "steps=1", "grad_accum=1", *under(strategy)).passed()
    assert run.check("rank_skew")["passed"] and run.check("gradient_matches")["passed"]


def test_unequal_numbers_of_forward_passes_are_named(lab):
    unequal, equal = lab(
        "experiment=sharded_hang", *OWN_SERVER, "strategy=fsdp", "hang_timeout_s=3", "steps=1", "-m"
    ).jobs
    assert unequal.first_finding("ranks") == ([2],) and "forward" in unequal.result["findings"][0]["message"]
    assert equal.result["status"] == "passed" and equal.check("gradient_matches")["passed"]


def test_a_model_is_built_shard_by_shard_from_its_files(lab, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    from ddp_lab.workloads.huggingface.chat import byte_tokenizer
    from ddp_lab.workloads.sft.shapes import SHAPES

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["tiny"]), dtype=torch.bfloat16)
    for part in (model, byte_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    job = (*SFT, "steps=2", f"workload.model={tmp_path / 'model'}", "workload.padding=packed")
    whole = lab(*job).passed()
    for strategy in ("fsdp", ZERO[2]):
        run = lab(*job, *under(strategy), "strategy.sharded_init=true").passed()
        assert course(run) == pytest.approx(course(whole), rel=1e-4) and run.result["info"]["padding"] == "packed"
        assert run.check("gradient_matches")["passed"] is None


def test_only_a_model_that_is_too_large_is_built_shard_by_shard(lab, saved):
    for flaw, is_sharded in (("small_host", True), ("large_host", False)):
        run = lab(*MLP, "strategy=fsdp", f"workload.flaw={flaw}").passed()
        assert ("sharded_init" in run.result["info"]) == is_sharded == (not run.check("gradient_matches")["passed"])
        assert course(run) == course(saved("fsdp"))


def test_random_weights_come_one_block_at_a_time():
    from transformers import AutoConfig, AutoModelForCausalLM

    from ddp_lab.workloads.huggingface.streaming import random_weights
    from ddp_lab.workloads.sft.shapes import SHAPES

    config = AutoConfig.for_model(**SHAPES["tiny"] | {"num_hidden_layers": 6})
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config)
    usual, drawn = AutoModelForCausalLM.from_config(config), {}
    for name, weight in random_weights(outline, torch.device("cpu")):
        drawn[name] = weight.detach().clone()
        assert sum(p.numel() for p in outline.parameters() if not p.is_meta) < usual.num_parameters() / 5
    for name, weight in (*usual.named_parameters(), *usual.named_buffers()):
        assert drawn[name].norm().item() == pytest.approx(weight.norm().item(), rel=0.1), name


@pytest.fixture(scope="module")
def saved(module_lab):
    runs = {}

    def run(strategy):
        if strategy not in runs:
            runs[strategy] = module_lab(*MLP, *under(strategy), "checkpoint_every=2").passed()
        return runs[strategy]

    return run


@pytest.mark.parametrize("strategy", ["fsdp", "hsdp world_size=4", *ZERO[1:]])
def test_a_resumed_job_is_bit_equal(lab, saved, strategy):
    resumed = lab(*MLP, *under(strategy), f"resume_from={second(saved(strategy))}").passed()
    assert course(resumed) == course(saved(strategy), 2) and not resumed.result["notes"]


@pytest.mark.parametrize(
    ("before", "after"), [("ddp", "fsdp"), ("fsdp", "ddp"), ("hsdp world_size=4", "fsdp world_size=4")]
)
def test_a_checkpoint_moves_between_strategies(lab, saved, before, after):
    resumed = lab(*MLP, *under(after), f"resume_from={second(saved(before))}").passed()
    assert course(resumed) == pytest.approx(course(saved(before), 2), rel=1e-5)


def test_a_checkpoint_moves_to_another_world_size(lab, saved):
    def shards(outcome):
        weights = {"model.first.weight": torch.zeros(64, 64), "optimizer.head.bias.exp_avg": torch.zeros(2)}
        dcp.load(weights, checkpoint_id=max(outcome.path.glob("checkpoints/step_*")) / "shards", no_dist=True)
        return list(weights.values())

    keys = ("strategy=fsdp", "world_size=3", "grad_accum=1", "workload.learning_rate=1e-20", "checkpoint_every=9")
    resumed = lab(*MLP, *keys, "steps=5", "max_grad_norm=1e-20", f"resume_from={saved('fsdp').path}").passed()
    assert any("world_size=2, so the order of the data differs" in note for note in resumed.result["notes"])
    (weight, moment), (weight_before, moment_before) = shards(resumed), shards(saved("fsdp"))
    assert weight.equal(weight_before) and moment.tolist() == pytest.approx((0.9 * moment_before).tolist())


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (ZERO[1], "fsdp", "Use strategy=deepspeed"),
        ("fsdp", ZERO[1], "Use strategy=fsdp"),
        (ZERO[1], ZERO[2], "stage=2"),
        (ZERO[1], f"{ZERO[1]} workload.flaw=frozen", "an optimizer of other parameters"),
    ],
)
def test_deepspeeds_checkpoint_stays_with_it(lab, saved, before, after, words):
    outcome = lab(*MLP, *under(after), f"resume_from={saved(before).path}")
    assert outcome.code == 2 and words in outcome.result["error"]


@pytest.mark.parametrize("strategy", ["fsdp", ZERO[1]])
def test_a_kill_while_a_rank_writes_its_part_loses_nothing(lab, saved, strategy):
    run = lab(*MLP, *under(strategy), "checkpoint_every=2", "max_restarts=1", "workload.flaw=dies_saving").passed()
    assert course(run) == course(saved(strategy)) and run.result["tables"]["restarts"][0]["resumed_at_step"] == 2
    assert sorted(os.listdir(run.path / "checkpoints")) == ["step_00000002", "step_00000004"]


@pytest.mark.parametrize("strategy", ["fsdp", ZERO[1]])
def test_one_ranks_full_disk_fails_the_check_but_not_the_training(lab, strategy):
    outcome = lab(*MLP, *under(strategy), "checkpoint_every=1", "workload.flaw=full_disk")
    assert outcome.code == 1 and "No space left" in outcome.check("checkpoints_saved")["detail"]
    assert len(outcome.steps()) == 4 and os.listdir(outcome.path / "checkpoints") == ["step_00000001"]


def test_ranks_that_cannot_see_the_shards_are_named(tmp_path):
    with pytest.raises(InvalidInput, match="rank 2 cannot see"):
        require_on_all_ranks(SimpleNamespace(gather=lambda own: [own, own, False]), tmp_path)


def test_an_update_that_deepspeed_drops_fails_a_check(lab):
    outcome = lab(*MLP, "strategy=deepspeed", "steps=1", "workload.flaw=infinite_gradient")
    assert outcome.code == 1 and "dropped 1 update" in outcome.check("updates_applied")["detail"]


def test_a_damaged_shard_is_passed_over(lab, saved, tmp_path):
    copy = shutil.copytree(saved("fsdp").path, tmp_path / "copy")
    os.truncate(copy / "checkpoints" / "step_00000004" / "shards" / "__1_0.distcp", 100)
    outcome = lab(*MLP, "strategy=fsdp", f"resume_from={copy}").passed()
    assert course(outcome) == course(saved("fsdp"), 2) and "__1_0.distcp has 100 bytes" in outcome.result["notes"][0]


@pytest.mark.parametrize(("strategy", "name"), [("fsdp", ".metadata"), (ZERO[1], "mp_rank_00_model_states.pt")])
def test_pickled_code_among_the_shards_is_not_run(lab, saved, tmp_path, strategy, name):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(second(saved(strategy)), tmp_path / "copy")
    with (folder / "shards" / name).open("wb") as file:
        (pickle.dump if strategy == "fsdp" else torch.save)(Payload(), file)
    data, manifest = (folder / "shards" / name).read_bytes(), json.loads((folder / "checkpoint.json").read_text())
    manifest["shards"][name] = [len(data), zlib.crc32(data)]
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    outcome = lab(*MLP, *under(strategy), f"resume_from={folder}")
    assert outcome.code == 2 and "could run any code" in outcome.output and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [
        ("fsdp", "skip_backward"),
        ("fsdp", "duplicate_data"),
        ("hsdp", "corrupt_weights strategy.shard_size=1"),
        ("deepspeed", "nan"),
    ],
)
def test_faults_are_caught(lab, strategy, fault):
    keys = ("world_size=3", "hang_timeout_s=3", "steps=8", "grad_accum=1", *f"fault={fault}".split())
    assert lab(*MLP, *under(strategy), *keys).passed().result["drill"]["caught"]


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        ("fsdp comm_hook=fp16", "compresses DDP's buckets"),
        ("fsdp probe_buckets=true", "Use strategy=ddp"),
        ("fsdp workload=collectives", "workload=collectives does not use"),
        ("fsdp backend=mpi launcher=mpirun", "cannot run on backend=mpi"),
        ("fsdp strategy.cpu_offload=true precision=fp16_mixed", "needs the gradients on the device"),
        ("fsdp strategy.sharded_init=true", "needs build_on_meta()"),
        ("fsdp strategy.sharded_init=true workload.flaw=forgets_a_weight", "no values for head.weight"),
        ("fsdp workload.flaw=scalar", "cannot shard a scalar, such as temperature"),
        ("fsdp workload.flaw=sparse", "sparse gradient of table"),
        ("fsdp workload.flaw=adafactor", "which FSDP cannot shard"),
        ("deepspeed workload.flaw=left_out", "DeepSpeed has none for head.weight"),
        ("fsdp fault=corrupt_weights", "only one rank updates each"),
        ("hsdp world_size=3", "strategy.shard_size that divides 3"),
        ("deepspeed fault=skip_backward", "makes the engine raise"),
        ("deepspeed strategy.sharded_init=true", "needs strategy.stage=3"),
        ("deepspeed strategy.config=absent.json", "cannot be read"),
        ("deepspeed workload.flaw=adafactor", "Adafactor may need their shapes"),
        ("ddp activation_checkpointing=true workload.flaw=no_blocks", "needs blocks"),
    ],
)
def test_what_cannot_work_is_refused(lab, strategy, words):
    outcome = lab(*MLP, *under(strategy))
    assert outcome.code == 2 and words in " ".join(outcome.output.split()) and "Traceback" not in outcome.output


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"zero_optimization": {"stage": 3}}', "stage to 3, but this job has strategy.stage=2"),
        ('{"bf16": {"enabled": true}}', "bf16.enabled to true, but this job has precision=fp32"),
        ('{"gradient_clipping": 1.0}', "max_grad_norm=0.5"),
        ('{"zero_optimization": true}', "is no DeepSpeed config"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "offloads to NVMe"),
        ("{'bf16': 1}", "is no JSON"),
        ('{"zero_optimization": {"overlap": true}}', "DeepSpeed refuses this job"),
        ('{"tensor_parallel": {"autotp_size": 2}}', "each rank has its own batches"),
    ],
)
def test_a_deepspeed_config_that_does_not_fit_is_refused(lab, tmp_path, text, words):
    (tmp_path / "ds.json").write_text(text)
    outcome = lab(*MLP, "strategy=deepspeed", "checkpoint_every=2", f"strategy.config={tmp_path / 'ds.json'}")
    assert outcome.code == 2 and words in " ".join(outcome.output.split())


def test_a_trainers_deepspeed_config_applies(lab, saved, tmp_path):
    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "bf16": {"enabled": "auto"},
        "checkpoint": {"load_universal": True},
        **dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
    }
    (tmp_path / "ds.json").write_text(json.dumps(config), encoding="utf-8-sig")
    run = lab(*MLP, "strategy=deepspeed", f"strategy.config={tmp_path / 'ds.json'}", "checkpoint_every=2").passed()
    assert course(run) == pytest.approx(course(saved(ZERO[1])), rel=1e-5) and "optimizer" in run.result["notes"][0]
    written = torch.load(second(run) / "shards" / "mp_rank_00_model_states.pt", weights_only=False)
    assert written["ds_config"]["zero_optimization"]["reduce_bucket_size"] == 1000
    assert "checkpoint" not in written["ds_config"]


def test_a_run_from_before_the_strategies_counts_as_one_of_ddp():
    assert "strategy" not in json.loads((FIXTURES / "format_1" / "drill" / "job.json").read_text())
    assert [run.config["strategy"] for run in read_runs([FIXTURES / "format_1" / "drill"])[0]] == ["ddp"]
