"""Loads the model and its tokenizer, and computes the loss."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.llama import modeling_llama  # noqa: F401  the default model, for the warm server

from ddp_lab.context import Context
from ddp_lab.errors import InvalidInput
from ddp_lab.workloads.sft import Sft
from ddp_lab.workloads.sft.examples import IGNORED
from ddp_lab.workloads.sft.shapes import SHAPES

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def load_model(sft: Sft, ctx: Context) -> torch.nn.Module:
    transformers.logging.set_verbosity(max(ctx.log.level, transformers.logging.WARNING))
    is_random = sft.random_weights or _is_bare_shape(sft.model)
    ctx.add_info(model=sft.model + (" (random weights)" if is_random else ""))
    built = []

    def build() -> None:
        config = load_config(sft)
        with _explaining("workload.model", sft.model, sft):
            if is_random:
                built.append(AutoModelForCausalLM.from_config(config, dtype=ctx.dtype))
            else:
                path = os.path.expanduser(sft.model)
                built.append(
                    AutoModelForCausalLM.from_pretrained(path, dtype=ctx.dtype, local_files_only=sft.local_files_only)
                )

    if not _is_bare_shape(sft.model):
        ctx.once_per_node(build)  # the others then find the files in the cache
    if not built:
        with torch.device(ctx.device) if is_random and _is_large(sft) else torch.device("cpu"):
            build()
    return built[0]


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


def byte_tokenizer() -> Any:
    """A token a byte, so it fits any text and any vocabulary of 258 or more. It pads with its end-of-turn token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=_CHAT_TEMPLATE
    )


def next_token_loss(
    model: torch.nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    """The mean over the labelled tokens, and zero for a batch that has none."""
    logits = model(
        input_ids=input_ids, attention_mask=attention_mask, use_cache=False
    ).logits  # [batch, length, vocabulary]
    total = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )
    return total / (targets != IGNORED).sum().clamp(min=1)


def _is_bare_shape(model: str) -> bool:
    return model in SHAPES or os.path.isfile(os.path.expanduser(model))


def _is_large(sft: Sft) -> bool:
    """Large shapes are drawn on the GPU, in a fraction of the time. The tiny one is the same on every device."""
    return sft.model != "tiny"


def _lacks_tokenizer(name: str) -> bool:
    folder = os.path.expanduser(name)
    return os.path.isdir(folder) and not any(file.startswith(("tokenizer", "vocab")) for file in os.listdir(folder))


@contextmanager
def _explaining(key: str, name: str, sft: Sft) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        cached = " With workload.local_files_only=true it must be in the cache." if sft.local_files_only else ""
        raise InvalidInput(
            f"{key}={name} cannot be loaded: {cause}\nGive a causal language model's hub name or folder, or one "
            f"of the shapes that need no download: {', '.join(SHAPES)}.{cached}"
        ) from error
