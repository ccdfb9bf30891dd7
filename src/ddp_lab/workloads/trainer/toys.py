"""The tiny models and rows that the checks train, and the record of a training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification, TrainerCallback

from ddp_lab.workloads.huggingface.chat import IGNORED

VOCABULARY, LENGTH, CLASSES = 64, 32, 4
Row = dict[str, Tensor]


def language_model(seed: int, dropout: float = 0.0) -> Any:
    torch.manual_seed(seed)
    return LlamaForCausalLM(_config(attention_dropout=dropout))


def classifier(seed: int) -> Any:
    torch.manual_seed(seed)
    return LlamaForSequenceClassification(_config(num_labels=CLASSES, pad_token_id=0))


def _config(**more: Any) -> Any:
    return LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=LENGTH,
        initializer_range=0.2,  # so that some tokens are much likelier than others from the start
        attn_implementation="eager",  # the fused kernels' gradients are not reproducible on a GPU
        use_cache=False,
        **more,
    )


def random_tokens(rows: int, seed: int) -> Tensor:
    return torch.randint(1, VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))


def counting_rows(rows: int, seed: int) -> list[Row]:
    """Rows that count upwards, which a model learns in a few steps, with 1 to 31 labelled tokens."""
    drawn = random_tokens(rows, seed)
    tokens = (drawn[:, :1] + torch.arange(LENGTH)) % VOCABULARY
    return labelled(tokens, tokens, counts=1 + drawn[:, 1] % (LENGTH - 1))


def labelled(tokens: Tensor, labels: Tensor, counts: Tensor) -> list[Row]:
    """Rows of which the first `counts` predictions count."""
    labels = labels.masked_fill(torch.arange(LENGTH) > counts[:, None], IGNORED)
    labels[:, 0] = IGNORED  # nothing predicts the first token
    return [{"input_ids": row, "labels": row_labels} for row, row_labels in zip(tokens, labels, strict=True)]


def stacked(rows: Sequence[Row], device: torch.device) -> Row:
    return {name: torch.stack([row[name] for row in rows]).to(device) for name in rows[0]}


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in tensors])


class Trace(TrainerCallback):  # type: ignore[misc]
    """Each update's loss as Trainer logs it, and the gradient that its optimizer got."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.gradients: list[Tensor] = []

    def on_pre_optimizer_step(self, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        self.gradients.append(flat([p.grad for p in model.parameters() if p.grad is not None]))

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.losses.append(float(logs["loss"]))
