"""Loads the model and its tokenizer."""

import os
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama  # noqa: F401  the default model, for the warm server

from ddp_lab.core.errors import InvalidInput
from ddp_lab.training.context import Context
from ddp_lab.workloads.huggingface.chat import byte_tokenizer
from ddp_lab.workloads.huggingface.loading import build_everywhere, explaining, follow_log_level
from ddp_lab.workloads.huggingface.streaming import Weights, random_weights, saved_weights
from ddp_lab.workloads.sft import Sft
from ddp_lab.workloads.sft.shapes import SHAPES


def load_model(sft: Sft, ctx: Context) -> torch.nn.Module:
    is_random = _announce(sft, ctx)
    build = partial(_random_model, sft, ctx) if is_random else partial(_saved_model, sft, ctx.dtype)
    return build_everywhere(
        ctx, build, may_download=not _is_bare_shape(sft.model), on_device=is_random and _is_large(sft)
    )


def load_outline(sft: Sft, ctx: Context) -> Any:
    follow_log_level(ctx)
    with torch.device("meta"):
        return _random_model(sft, ctx)


def stream_weights(sft: Sft, ctx: Context) -> Weights:
    """Those of the outline."""
    if _announce(sft, ctx):
        return random_weights(load_outline(sft, ctx), ctx.device)
    return saved_weights(build_everywhere(ctx, partial(_saved_model, sft, "auto"), may_download=True, on_device=False))


def _announce(sft: Sft, ctx: Context) -> bool:
    """Returns whether the weights are random."""
    follow_log_level(ctx)
    is_random = sft.random_weights or _is_bare_shape(sft.model)
    ctx.add_info(model=sft.model + (" (random weights)" if is_random else ""))
    return is_random


def _random_model(sft: Sft, ctx: Context) -> torch.nn.Module:
    config = load_config(sft)
    with _explaining("workload.model", sft.model, sft):
        return AutoModelForCausalLM.from_config(config, dtype=ctx.dtype)


def _saved_model(sft: Sft, dtype: torch.dtype | str) -> torch.nn.Module:
    load_config(sft)  # which refuses a model that brings its own code
    with _explaining("workload.model", sft.model, sft):
        path = os.path.expanduser(sft.model)
        return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, local_files_only=sft.local_files_only)


def load_config(sft: Sft) -> Any:
    if sft.model in SHAPES:
        return AutoConfig.for_model(**SHAPES[sft.model])
    with _explaining("workload.model", sft.model, sft):
        return AutoConfig.from_pretrained(
            os.path.expanduser(sft.model), local_files_only=sft.local_files_only, trust_remote_code=False
        )


def load_tokenizer(sft: Sft) -> Any:
    if sft.tokenizer is None and (_is_bare_shape(sft.model) or (sft.random_weights and _lacks_tokenizer(sft.model))):
        return byte_tokenizer()
    key, name = ("workload.tokenizer", sft.tokenizer) if sft.tokenizer else ("workload.model", sft.model)
    if _lacks_tokenizer(name):
        raise InvalidInput(f"{key}={name} holds no tokenizer. Name one with workload.tokenizer.")
    with _explaining(key, name, sft):
        return AutoTokenizer.from_pretrained(
            os.path.expanduser(name), local_files_only=sft.local_files_only, trust_remote_code=False
        )


def _is_bare_shape(model: str) -> bool:
    return model in SHAPES or os.path.isfile(os.path.expanduser(model))


def _is_large(sft: Sft) -> bool:
    """Large shapes are drawn on the GPU, in a fraction of the time. The tiny one is the same on every device."""
    return sft.model != "tiny"


def _lacks_tokenizer(name: str) -> bool:
    folder = os.path.expanduser(name)
    return os.path.isdir(folder) and not any(file.startswith(("tokenizer", "vocab")) for file in os.listdir(folder))


def _explaining(key: str, name: str, sft: Sft) -> AbstractContextManager[None]:
    return explaining(f"{key}={name}", "a causal language model", SHAPES, sft.local_files_only)
