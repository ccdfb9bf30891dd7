"""Loads the model, and wraps it so that one call takes a micro-batch's chunks."""

import os
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForImageTextToText
from transformers.models.llava_onevision import modeling_llava_onevision  # noqa: F401  for the warm server
from transformers.models.qwen2 import modeling_qwen2  # noqa: F401
from transformers.models.siglip import modeling_siglip  # noqa: F401
from transformers.utils import is_flash_attn_2_available

from ddp_lab.core.errors import InvalidInput
from ddp_lab.training.context import Context
from ddp_lab.workloads.huggingface.loading import build_everywhere
from ddp_lab.workloads.huggingface.streaming import Weights, random_weights, saved_weights
from ddp_lab.workloads.vlm.chunks import Chunked
from ddp_lab.workloads.vlm.processors import explaining_model, load_config
from ddp_lab.workloads.vlm.settings import VlmSettings
from ddp_lab.workloads.vlm.shapes import SHAPES


def load_model(vlm: VlmSettings, ctx: Context) -> Chunked:
    is_random = _is_random(vlm)
    build = partial(_random_model, vlm, ctx) if is_random else partial(_saved_model, vlm, ctx, ctx.dtype)
    model = build_everywhere(ctx, build, may_download=not is_random, on_device=is_random and vlm.model != "tiny")
    return _prepared(model, vlm, ctx)


def load_outline(vlm: VlmSettings, ctx: Context) -> Chunked:
    with torch.device("meta"):
        return _prepared(_random_model(vlm, ctx), vlm, ctx)


def stream_weights(vlm: VlmSettings, ctx: Context) -> Weights:
    """Those of the outline."""
    if _is_random(vlm):
        with torch.device("meta"):
            model = _random_model(vlm, ctx)
        weights = random_weights(model, ctx.device)
    else:
        build = partial(_saved_model, vlm, ctx, "auto")
        weights = saved_weights(build_everywhere(ctx, build, may_download=True, on_device=False))
    return ((f"vlm.{name}", weight) for name, weight in weights)


def _is_random(vlm: VlmSettings) -> bool:
    return vlm.random_weights or vlm.model in SHAPES


def _random_model(vlm: VlmSettings, ctx: Context) -> torch.nn.Module:
    attention = choose_attention(ctx.device, ctx.dtype, is_flash_attn_2_available())
    with explaining_model(vlm):
        return AutoModelForImageTextToText.from_config(load_config(vlm), dtype=ctx.dtype, attn_implementation=attention)


def _saved_model(vlm: VlmSettings, ctx: Context, dtype: torch.dtype | str) -> torch.nn.Module:
    attention = choose_attention(ctx.device, ctx.dtype, is_flash_attn_2_available())
    with explaining_model(vlm):
        return AutoModelForImageTextToText.from_pretrained(
            os.path.expanduser(vlm.model),
            local_files_only=vlm.local_files_only,
            dtype=dtype,
            attn_implementation=attention,
        )


def _prepared(model: Any, vlm: VlmSettings, ctx: Context) -> Chunked:
    choose_what_trains(model, vlm)
    ctx.add_info(
        model=vlm.model + (" (random weights)" if _is_random(vlm) else ""),
        attention=model.config.get_text_config()._attn_implementation,
    )
    ctx.add_metrics(trainable_parameter_count=sum(p.numel() for p in model.parameters() if p.requires_grad))
    return Chunked(model, vlm.objective)


def choose_attention(device: torch.device, dtype: torch.dtype, has_flash: bool) -> str | None:
    """None leaves it to transformers, which takes SDPA for every model that has it."""
    return "flash_attention_2" if has_flash and device.type == "cuda" and dtype != torch.float32 else None


def choose_what_trains(model: Any, vlm: VlmSettings) -> None:
    tower = model.get_encoder(modality="image")
    if vlm.freeze_vision:
        if tower is model or tower is model.base_model:
            raise InvalidInput(f"workload.model={vlm.model} has no vision tower. Use workload.freeze_vision=false.")
        tower.requires_grad_(False)
    elif hasattr(model.config, "vision_feature_layer"):
        # LLaVA takes its features from before these. No rank ever has a gradient for them, and that would
        # hide what a rank without images does to DDP.
        for name, module in tower.named_modules():
            if name.rpartition(".")[2] in ("post_layernorm", "head"):
                module.requires_grad_(False)
    if vlm.gradient_checkpointing:
        # The reentrant kind hides parameters from find_unused_parameters.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})  # transformers 5.17 has only the second name, which 5.27 deprecates
        model.disable_input_require_grads()  # only that kind needs it, and it would differentiate a frozen tower
