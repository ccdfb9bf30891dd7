"""A transformers model that is too large for one rank: its outline on the meta device, and its weights one by one."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from ddp_lab.training.blocks import declared_blocks

Weights = Iterator[tuple[str, torch.Tensor]]


def saved_weights(model: torch.nn.Module) -> Weights:
    """Of a model that was loaded in its files' dtype. Its tensors are then those files, mapped and not yet read."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers()


def random_weights(model: Any, device: torch.device) -> Weights:
    """Initialises a model on the meta device as transformers does, with one block at a time on `device`."""
    blocks = set(declared_blocks(model))

    def within(module: torch.nn.Module, path: str, owner: Any) -> Weights:
        owner, is_block = module if isinstance(module, PreTrainedModel) else owner, module in blocks
        for name, child in () if is_block else module.named_children():
            yield from within(child, f"{path}.{name}".lstrip("."), owner)
        module.to_empty(device=device, recurse=is_block)
        with torch.no_grad():
            module.apply(owner._init_weights) if is_block else owner._init_weights(module)
        yield from module.named_parameters(path, recurse=is_block)
        yield from module.named_buffers(path, recurse=is_block)
        module.to_empty(device="meta", recurse=is_block)

    return within(model, "", model)


def as_stand_in(model: Any, device: torch.device) -> Any:
    """Makes a model on the meta device fit for trials, with a single random tensor for all weights of one shape."""
    shared: dict[tuple[torch.Size, bool], torch.nn.Parameter] = {}
    for module in model.modules():
        if any(module.named_buffers(recurse=False)):
            module.to_empty(device=device, recurse=False)
            model._init_weights(module)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if (kind := (parameter.shape, name == "bias")) not in shared:
                values = torch.full_like(parameter, name != "bias", device=device)
                shared[kind] = torch.nn.Parameter(values.normal_(std=0.02) if values.dim() > 1 else values)
            setattr(module, name, shared[kind])
    return model
