import itertools
import json
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sft_options import ALL, OPTIONS, PLAIN, assert_same_arithmetic, gradient_error, split
from transformers import AutoConfig, AutoModelForCausalLM

from ddp_lab.training.strategies.options import Ddp
from ddp_lab.workloads.sft import Sft
from ddp_lab.workloads.sft.attention import PACKED, Packing, packed_attention
from ddp_lab.workloads.sft.batches import Collate, deal, deal_by_tokens
from ddp_lab.workloads.sft.compiling import one_pass_adamw
from ddp_lab.workloads.sft.examples import IGNORED, Example, common_prefix
from ddp_lab.workloads.sft.fast.linear import replace_linear_layers
from ddp_lab.workloads.sft.fast.sizes import Ladder
from ddp_lab.workloads.sft.loss import next_token_loss
from ddp_lab.workloads.sft.options import choose_speed, obstacle_to_graphs
from ddp_lab.workloads.sft.shapes import SHAPES
from ddp_lab.workloads.sft.trials import Trials
from harness import call


@pytest.fixture(scope="module")
def plain(module_lab):
    return module_lab(*PLAIN, *split(1)).passed()


@pytest.fixture(scope="module")
def plain_under_autocast(module_lab):
    return module_lab(*PLAIN, *split(1), "precision=bf16_mixed").passed()


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_gives_the_plain_steps_loss_and_gradients(lab, plain, option, world_size):
    run = lab(*PLAIN, *split(world_size), *OPTIONS[option]).passed()
    assert_same_arithmetic(run, plain)
    assert not run.result["notes"]


def test_other_rows_do_not_pass_for_the_same_arithmetic(lab, plain):
    assert gradient_error(lab(*PLAIN, "world_size=1", "workload.batch_size=7").passed(), plain) > 0.03


def test_all_options_together_under_autocast_accumulation_and_workers(lab, plain_under_autocast):
    overrides = ("precision=bf16_mixed", "workload.batch_size=2", "grad_accum=2", "workload.num_workers=1")
    run = lab(*PLAIN, *ALL, *overrides, "verify=true", "workload.cuda_graphs=true").passed()  # which a CPU ignores
    assert_same_arithmetic(run, plain_under_autocast)
    metrics = run.result["metrics"]
    assert run.check("gradient_matches")["passed"] and metrics["padding_percent"] == 0
    # Of each micro-batch's two examples, the second is spared the prefix, and that counts for no work.
    for step in run.steps():
        assert step["shared_tokens"] == 2 * metrics["shared_prefix_tokens"] > 0
        assert step["flops"] / (step["tokens"] - step["shared_tokens"]) > 5 * metrics["parameter_count"]
    assert sum(step["flops"] for step in run.steps() + run.steps(1)) < sum(
        step["flops"] for step in plain_under_autocast.steps()
    )


@pytest.mark.parametrize("world_size", [1, 2])
def test_compiled_layers_give_the_same_and_compile_in_the_first_step_only(lab, plain, world_size):
    run = lab(*PLAIN, *split(world_size), *ALL, "compile=true", "workload.backend=aot_eager", "verify=true").passed()
    assert_same_arithmetic(run, plain)
    assert len({step["tokens"] for step in run.steps()}) > 2 and not run.result["notes"]
    assert ["compile_ms" in step for step in run.steps()] == [True, False, False, False]
    assert run.check("gradient_matches")["passed"]


def test_a_job_that_replays_graphs_resumes_with_the_same_buckets(lab, tmp_path):
    # In a deep model a piece has several gradients, and hands them to DDP in another order than a plain pass does.
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["tiny"] | {"model_type": "qwen2", "num_hidden_layers": 8}))
    model = (f"workload.model={tmp_path}/config.json", "workload.batch_size=1", "workload.max_seq_length=160")
    job = (*PLAIN, *ALL, *model, "workload.taped=true", "world_size=1", "comm_hook=powersgd", "steps=3")
    whole = lab(*job, "checkpoint_every=3", "verify=true").passed()
    rest = lab(*job, f"resume_from={whole.path}/checkpoints/step_00000003").passed()
    assert whole.check("gradient_matches")["passed"] and rest.result["metrics"]["cuda_graph_shapes"]
    assert [step["grad_norm"] for step in rest.steps()] == [step["grad_norm"] for step in whole.steps()[3:]]


TAPED = (*PLAIN, *ALL, "precision=bf16_mixed", "workload.taped=true", "workload.kernel_on_cpu=true", "verify=true")


@pytest.mark.parametrize(
    ("settings", "in_place", "sums"),
    [
        (("bucket_cap_mb=0.1",), 15, True),
        (("static_graph=true", "comm_hook=none", "max_grad_norm=100"), 15, False),
        (("workload.batch_size=2", "grad_accum=2", "no_sync=false"), 0, False),
    ],
    ids=["summed", "averaged", "accumulated"],
)
def test_replayed_products_write_into_the_buckets(lab, plain_under_autocast, settings, in_place, sums):
    run = lab(*TAPED, *split(2), *settings).passed()
    assert_same_arithmetic(run, plain_under_autocast)
    assert run.check("gradient_matches")["passed"] and not run.result["notes"]
    assert (run.result["metrics"]["gradients_in_place"], run.result["metrics"]["sums"]) == (in_place, sums)


def test_powersgd_keeps_its_buckets_to_itself_and_a_missing_triton_costs_a_note(lab):
    run = lab(*TAPED, *split(1), "comm_hook=powersgd", "workload.kernel_on_cpu=false").passed()
    assert run.check("gradient_matches")["passed"] and run.result["metrics"]["gradients_in_place"] == 0
    (note,) = run.result["notes"]
    assert "Triton cannot build its kernel" in note and "uses torch's fused AdamW" in note


@pytest.mark.parametrize(
    ("trial", "note"),
    [
        ("capture", "cuda_graphs=true: on rank 1, it is out of memory"),
        ("packing", "padding=packed: on rank 1, it is out of memory"),
        ("try_kernel", "on rank 1, Triton cannot build its kernel"),
    ],
)
def test_all_ranks_fall_back_when_one_must(lab, plain_under_autocast, trial, note):
    graphs = f"workload.cuda_graphs={trial != 'try_kernel'}"
    run = lab(*TAPED, *split(2), graphs, f"workload.fails_on_rank_1={trial}", "timeout_s=60").passed()
    assert_same_arithmetic(run, plain_under_autocast)
    assert all(note in run.json(f"report_rank{rank}.json")["notes"][0] for rank in (0, 1))
    assert ("cuda_graph_shapes" in run.result["metrics"]) == (trial == "try_kernel")


def test_a_job_with_rounded_weights_resumes_exactly(lab):
    job = (*TAPED, "world_size=3", "workload.batch_size=1", "bucket_cap_mb=0.1")
    whole = lab(*job, "checkpoint_every=2").passed()
    rest = lab(*job, f"resume_from={whole.path}/checkpoints/step_00000002").passed()
    assert [step["grad_norm"] for step in rest.steps()] == [step["grad_norm"] for step in whole.steps()[2:]]


@pytest.mark.parametrize(
    ("padding", "comm_hook", "saves", "resumes", "words"),
    [
        ("packed", "powersgd", None, None, None),
        ("packed", "bf16", 5, "run", None),
        ("packed", "powersgd", 5, None, "PowerSGD"),
        ("packed", "powersgd", None, "run", "PowerSGD"),
        ("longest", None, None, None, "only packed"),
    ],
)
def test_jobs_that_cannot_have_graphs(padding, comm_hook, saves, resumes, words):
    job = SimpleNamespace(comm_hook=comm_hook, checkpoint_every=saves, resume_from=resumes)
    job.strategy, job.activation_checkpointing = SimpleNamespace(build=Ddp), False
    obstacle = obstacle_to_graphs(job, padding)
    assert words in obstacle if words else obstacle is None


def test_a_compiler_that_fails_costs_a_note(lab, plain):
    run = lab(*PLAIN, *split(1), "compile=true", "workload.backend=broken").passed()
    assert_same_arithmetic(run, plain)
    (note,) = run.result["notes"]
    assert "cannot take compile=true" in note and "no compiler on this machine" in note


def test_a_model_that_cannot_be_packed_is_padded_and_says_so(lab, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["tiny"] | {"model_type": "mistral", "sliding_window": 16}))
    run = lab("workload=sft", "steps=1", f"workload.model={tmp_path}/config.json", *OPTIONS["share_prefix"]).passed()
    assert run.result["info"]["padding"] == "longest" and run.result["metrics"]["padding_percent"] > 0
    assert "cannot take workload.padding=packed: its attention window of 16" in run.result["notes"][0]
    assert "cannot take workload.share_prefix=true: it needs workload.padding=packed" in run.result["notes"][1]


def build(model_type, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES["tiny"] | {"model_type": model_type, "pad_token_id": 0} | changes)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("model_type", "changes", "obstacle"),
    [
        ("qwen2", {}, None),
        ("gpt2", {}, None),  # learned positions
        ("granite", {"logits_scaling": 8.0}, None),
        ("mixtral", {"num_local_experts": 4}, None),
        ("gemma2", {"head_dim": 16}, "caps its scores"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "carry one example's tokens into the next"),
        ("bloom", {}, "cannot replace its attention"),
    ],
)
def test_the_trials_tell_which_architectures_can_be_packed(model_type, changes, obstacle):
    model = build(model_type, **changes)
    original, state = model.config._attn_implementation, torch.get_rng_state()
    trials = Trials(model, tolerance=1e-3)
    assert trials.labelled_logits() is None
    found = trials.packing(max_length=512)
    assert found is None if obstacle is None else obstacle in found
    assert obstacle or trials.shared_prefix() is None
    assert (model.config._attn_implementation == original) == (obstacle is not None)
    assert torch.get_rng_state().equal(state) and all(p.grad is None for p in model.parameters())


def test_the_trials_notice_ignored_positions_and_a_bypassed_head():
    model = build("gpt2")
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True)
    model.get_output_embeddings = lambda: torch.nn.Linear(1, 1)
    trials = Trials(model, tolerance=1e-3)
    assert "do not come from its output embedding" in trials.labelled_logits()
    assert "logits then differ" in trials.packing(max_length=512)


def test_the_trials_notice_a_layer_that_reads_the_token_before():
    def add_the_token_before(_layer, args, kwargs):  # but never another example's
        return (args[0] + args[0].roll(1, dims=1) * (kwargs["position_ids"] > 0)[..., None], *args[1:]), kwargs

    model = build("llama")
    model.model.layers[0].register_forward_pre_hook(add_the_token_before, with_kwargs=True)
    trials = Trials(model, tolerance=0.05)
    assert trials.packing(max_length=512) is None
    assert "logits then differ" in trials.shared_prefix()


def test_a_model_that_rescales_its_weights_gets_no_rounded_copies():
    notes, sft = [], Sft(model="rwkv")
    precision = SimpleNamespace(autocast="bfloat16", tf32=False, loss_scaling=False)
    ctx = SimpleNamespace(dtype=torch.float32, precision=precision, add_note=notes.append, add_info=dict)
    ctx.device, ctx.gather = torch.device("cpu"), lambda value: [value]
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("rwkv", hidden_size=16, num_hidden_layers=2, vocab_size=2**17)
    )
    speed = choose_speed(sft, ctx, model)
    replace_linear_layers(model)
    assert one_pass_adamw(sft, ctx, model, speed) is None and "the model changes them itself" in notes[0]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_packed_attention_is_each_examples_own(lengths):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, heads, sum(lengths), 8, generator=generator) for heads in (4, 2, 2))
    alone = [
        torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
        for parts in zip(*(part.split(lengths, dim=2) for part in (query, key, value)), strict=True)
    ]
    packing = Packing.of(lengths)
    output, _ = packed_attention(None, query, key, value, None, packing=packing)
    torch.testing.assert_close(output, torch.cat(alone, dim=2).transpose(1, 2))
    assert packing.positions.tolist() == [position for length in lengths for position in range(length)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 4))
def test_a_shared_prefix_is_attended_to_as_if_each_example_had_it(own_lengths, prefix):
    generator, lengths = torch.Generator().manual_seed(0), [prefix + length for length in own_lengths]
    parts = [torch.randn(1, heads, prefix + sum(own_lengths), 8, generator=generator) for heads in (4, 2, 2)]
    owns = torch.arange(prefix, prefix + sum(own_lengths)).split(own_lengths)
    whole = torch.cat([torch.cat([torch.arange(prefix), own]) for own in owns])
    expected, _ = packed_attention(None, *(part[:, :, whole] for part in parts), None, packing=Packing.of(lengths))
    packing = Packing.of(lengths, prefix=prefix)
    output, _ = packed_attention(None, *parts, None, packing=packing)
    torch.testing.assert_close(output[:, whole], expected)
    assert packing.whole.equal(whole) and packing.whole_bounds.diff().tolist() == lengths
    assert packing.bounds.diff().tolist() == [lengths[0], *own_lengths[1:]]
    assert packing.positions[whole].equal(Packing.of(lengths).positions)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 4), st.integers(0, 3))
def test_the_stretches_of_queries_and_of_keys_both_give_the_causal_mask(own_lengths, prefix, spare):
    lengths = [prefix + length for length in own_lengths]
    packing = Packing.of(lengths, max(lengths) + spare, prefix).with_stretches()
    blocks = [torch.ones(length, length).tril()[prefix if index else 0 :] for index, length in enumerate(lengths)]
    mask = torch.block_diag(*blocks).bool()
    for stretches, expected in ((packing.keys_seen, mask), (packing.seen_by, mask.T)):
        columns = torch.arange(expected.shape[1])
        assert ((stretches[:, :1] <= columns) & (columns < stretches[:, 1:])).equal(expected)


@pytest.mark.parametrize(
    ("rows", "labels", "prefix"),
    [
        (["abcde", "abxde", "abcdefg"], 1, 2),
        (["abcde", "xbcde"], 1, 0),
        (["abcde", "abcde"], 2, 2),  # c has a target, which each example must count
        (["abcdefg", "abc"], 1, 1),
        (["abcde"], 1, 3),
    ],
)
def test_the_common_prefix_ends_at_a_difference_or_a_target(rows, labels, prefix):
    assert common_prefix([example_of(list(row.encode()), labels) for row in rows]) == prefix


@given(st.lists(st.integers(1, 512), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 3), st.integers(1, 5))
def test_balancing_keeps_each_updates_rows_and_evens_out_the_tokens(lengths, batch_size, grad_accum, world_size):
    lengths, ranks = numpy.array(lengths), range(world_size)
    usual = [deal(len(lengths), batch_size, rank, world_size, seed=0) for rank in ranks]
    balanced = [deal_by_tokens(lengths, batch_size, grad_accum, rank, world_size, seed=0) for rank in ranks]
    for _ in range(3):
        expected, rows = (
            numpy.array([[next(hand) for _ in range(grad_accum)] for hand in hands]) for hands in (usual, balanced)
        )
        assert rows.shape == expected.shape and sorted(rows.flat) == sorted(expected.flat)
        assert numpy.ptp(lengths[rows].sum(axis=(1, 2))) <= numpy.ptp(lengths[rows])


def example_of(tokens, labels):
    """Its labels are its last tokens but one."""
    targets = [*[IGNORED] * (len(tokens) - labels - 1), *tokens[-labels:], IGNORED]
    return Example(numpy.array(tokens, numpy.int32), numpy.array(targets), False)


def examples_of(shapes, prefix=0):
    """Each has a number of labels, and a length beyond the prefix."""
    return [
        example_of([*range(prefix), *range(row, row + length)], labels) for row, (length, labels) in enumerate(shapes)
    ]


ROW_SHAPES = st.integers(2, 200).flatmap(lambda length: st.tuples(st.just(length), st.integers(1, length - 1)))


@given(st.lists(ROW_SHAPES, min_size=1, max_size=12), st.integers(1, 6), st.sampled_from([0, 1, 150]))
def test_a_batch_takes_its_rungs_shapes_and_keeps_every_label(shapes, batch_size, prefix):
    examples = examples_of(shapes, prefix)
    ladder = Ladder(examples, batch_size, prefix)
    for rows in itertools.islice(deal(len(examples), batch_size, 0, 1, seed=0), 4):
        size = ladder.size_of_rows(rows)
        data, counts = Collate(True, True, 0, None, ladder, prefix)([examples[row] for row in rows])
        assert data["input_ids"].shape == data["position_ids"].shape == (1, size.tokens)
        assert data["packing"].grid.shape == (batch_size + 1, size.longest) and len(data["labelled"]) == size.labelled
        assert int((data["targets"] != IGNORED).sum()) == counts["loss_terms"]
        assert counts["padding_tokens"] == size.tokens - counts["tokens"] + (batch_size - 1) * prefix > 0
        assert len(data["packing"].keys_seen) == size.tokens
        assert not prefix or len(data["packing"].whole) == size.tokens + batch_size * prefix


def test_many_batches_share_a_few_sizes_and_waste_little():
    generator = numpy.random.default_rng(0)
    lengths = generator.integers(100, 330, 2000)
    examples = examples_of(zip(lengths, (lengths * generator.uniform(0.4, 0.8, 2000)).astype(int), strict=True))
    ladder, batches = Ladder(examples, 32), list(itertools.islice(deal(2000, 32, 0, 1, seed=0), 2000))
    sizes = [ladder.size_of_rows(rows) for rows in batches]
    assert len(set(sizes)) <= 32 and sum(size.tokens for size in sizes) < 1.02 * lengths[batches].sum()


def test_a_shared_prefix_gets_no_room_for_labels():
    examples = examples_of([(length, 40) for length in range(50, 70)], 400)
    assert 80 <= Ladder(examples, 2, 400).size_of_rows([0, 1]).labelled < 130


def test_a_long_answer_among_short_ones_gets_room_for_its_labels_and_no_long_filler():
    examples = examples_of([(480, 400), *((length, 3) for length in range(300, 500))])
    size = Ladder(examples, 2).size_of_rows([0, 1])
    assert 780 < size.tokens < 900 and 403 <= size.labelled <= size.tokens and size.longest < 500


@pytest.mark.parametrize("labelled_only", [True, False])
@pytest.mark.parametrize("prefix", [0, 3])
def test_the_filler_and_the_shared_prefix_change_neither_loss_nor_gradient(labelled_only, prefix):
    model, examples = build("gpt2", max_position_embeddings=9), examples_of([(6, 2), (3, 1)], 3)
    model.set_attn_implementation(PACKED)

    def loss_and_gradients(*layout):
        loss = next_token_loss(model, **Collate(True, labelled_only, 0, None, *layout)(examples)[0])
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(loss_and_gradients(Ladder(examples, 2, prefix), prefix), loss_and_gradients(None))


def test_the_fast_experiment_turns_on_what_the_reference_study_pins_off():
    fast, reference = (call(f"experiment={name}", "--cfg", "job")[1] for name in ("sft_fast", "sft_gsm8k"))
    for key in {*OPTIONS, "cuda_graphs", "compile"} - {"packed"}:
        assert f"{key}: true" in fast and f"{key}: false" in reference
    assert "padding: packed" in fast and "padding: max_length" in reference
