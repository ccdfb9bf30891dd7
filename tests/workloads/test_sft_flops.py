import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from ddp_lab.workloads.sft import flops
from ddp_lab.workloads.sft.batches import Collate
from ddp_lab.workloads.sft.examples import IGNORED, Example
from ddp_lab.workloads.sft.flops import FlopCount
from ddp_lab.workloads.sft.loss import next_token_loss
from ddp_lab.workloads.sft.shapes import SHAPES

LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}


def build(model_type, **changes):
    config = AutoConfig.for_model(**SHAPES["tiny"] | {"model_type": model_type, "pad_token_id": 0} | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")


@pytest.mark.parametrize("labelled_only", [True, False])
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {"tie_word_embeddings": False}),
        ("qwen3", {"head_dim": 32}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 2}),
        ("deepseek_v3", {**LATENT, **EXPERTS, "first_k_dense_replace": 1, "num_key_value_heads": 4}),
    ],
)
def test_the_count_is_torchs(monkeypatch, model_type, changes, labelled_only):
    monkeypatch.setattr(flops, "_pairs", lambda length, _window: length**2)  # eager attention masks, and skips nothing
    model, tokens = build(model_type, **changes), numpy.arange(1, 41, dtype=numpy.int32)
    examples = [Example(tokens, numpy.where(tokens > unlabelled, tokens, IGNORED), False) for unlabelled in (10, 33)]
    data, counts = Collate(False, labelled_only, 0, None, None, 0, FlopCount.of(model))(examples)
    with FlopCounterMode(display=False) as counter:
        next_token_loss(model, **data).backward()
    assert counts["flops"] == pytest.approx(counter.get_total_flops(), rel=1e-4)  # a rotary embedding has a product


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 5), st.none() | st.integers(1, 12))
def test_attention_counts_the_pairs_that_the_mask_leaves(own_lengths, prefix, window):
    lengths = [prefix + length for length in own_lengths]
    masks = [torch.ones(length, length).tril().triu(1 - (window or length)) for length in lengths]
    pairs = masks[0].sum() + sum(mask[prefix:].sum() for mask in masks[1:])
    assert FlopCount(0, 0, {window: 1}).of_batch(lengths, prefix, 0) == 6 * pairs
    assert FlopCount(1, 0, {}).of_batch(lengths, prefix, 0) == 6 * (prefix + sum(own_lengths))


@pytest.mark.parametrize(
    ("model_type", "changes", "per_pair"),
    [
        ("mistral", {"sliding_window": 8}, {8: 256}),
        ("gemma2", {"sliding_window": 8, "head_dim": 16}, {8: 128, None: 128}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {None: 128}),
        ("mamba", {}, {}),
    ],
)
def test_each_layer_attends_as_far_as_its_kind_does(model_type, changes, per_pair):
    assert FlopCount.of(build(model_type, **changes)).per_pair == per_pair
