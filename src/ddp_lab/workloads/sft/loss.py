"""The loss of a batch in any layout."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ddp_lab.workloads.huggingface.chat import IGNORED

Criterion = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def mean_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The mean over the labelled tokens, and zero for a batch that has none."""
    total = torch.nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")
    return total / (targets != IGNORED).sum().clamp(min=1)


def next_token_loss(
    model: torch.nn.Module, targets: torch.Tensor, criterion: Criterion = mean_cross_entropy, **inputs: Any
) -> torch.Tensor:
    return criterion(logits_of(model, **inputs), targets.flatten())


def logits_of(model: torch.nn.Module, labelled: torch.Tensor | None = None, **inputs: Any) -> torch.Tensor:
    """[tokens, vocabulary], for all tokens or the `labelled` ones.

    They are picked on their way into the head, so that whatever the model does to its logits afterwards still happens.
    """
    with ExitStack() as stack:
        if labelled is not None:
            head = getattr(model, "module", model).get_output_embeddings()  # type: ignore[operator]

            def pick(_head: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
                return arguments[0].flatten(0, 1).index_select(0, labelled).unsqueeze(0)

            stack.enter_context(head.register_forward_pre_hook(pick))
        return model(**inputs, use_cache=False).logits.flatten(0, 1)
