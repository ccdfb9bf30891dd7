"""The kernels of `varlen_kernels` as operators, which torch.compile can trace and differentiate.

Only a GPU's torch brings Triton, so the kernels are imported when they first run.
"""

from typing import Any

import torch
from torch import Tensor

_MOST_PARTS = 3  # a few key heads alone would not fill the GPU


def fits(query: Tensor, key: Tensor) -> bool:
    """The tiles are made for Hopper's shared memory, and the kernels count elements in 32 bits."""
    is_hopper = torch.version.hip is None and torch.cuda.get_device_properties(query.device).major == 9
    return is_hopper and query.shape[-1] in (16, 64, 128) and query.numel() < 2**31 and key.numel() < 2**31


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, keys_seen: Tensor, seen_by: Tensor, scale: float
) -> Tensor:
    """`keys_seen` has each query's first key and the end of its keys. `seen_by` has the same of each key's queries."""
    return _forward(query.contiguous(), key.contiguous(), value.contiguous(), keys_seen, seen_by, scale)[0]


@torch.library.custom_op("ddp_lab::varlen_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, keys_seen: Tensor, seen_by: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    from ddp_lab.workloads.sft.fast import varlen_kernels

    outputs = _empty_outputs(query)
    varlen_kernels.forward((query, key, value, keys_seen, seen_by), scale, outputs)
    return outputs


@torch.library.custom_op("ddp_lab::varlen_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys_seen: Tensor,
    seen_by: Tensor,
    output: Tensor,
    log_totals: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from ddp_lab.workloads.sft.fast import varlen_kernels

    results = _empty_gradients(gradient, query, key)
    varlen_kernels.backward(gradient, (query, key, value, keys_seen, seen_by), scale, (output, log_totals), results)
    return results


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[0] * query.shape[1], dtype=torch.float32)


def _empty_gradients(_gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    parts = min(_MOST_PARTS, query.shape[1] // key.shape[1])
    return torch.empty_like(query), key.new_empty(parts, *key.shape), key.new_empty(parts, *key.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    of_query, of_key, of_value = _backward(gradient.contiguous(), *ctx.saved_tensors, ctx.scale)
    return of_query, of_key.sum(0), of_value.sum(0), None, None, None


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_keep)
