"""A model's blocks: the units in which FSDP gathers weights, and activation checkpointing computes again."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint


def declared_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost modules of the classes that transformers' models declare as their layers."""
    kinds = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def within(module: torch.nn.Module) -> list[torch.nn.Module]:
        if type(module).__name__ in kinds and module is not model:
            return [] if isinstance(module, torch.nn.Embedding) else [module]  # whose weight the head may share
        return [block for child in module.children() for block in within(child)]

    return list(dict.fromkeys(within(model)))


def checkpoint_activations(model: torch.nn.Module, blocks: Sequence[torch.nn.Module]) -> None:
    """In place, so that the parameters keep their names."""
    for block in blocks:
        # The reentrant kind takes no keyword arguments, and hides parameters from find_unused_parameters.
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):  # a second pass would add to that cache again
            module.config.use_cache = False  # type: ignore[union-attr]
