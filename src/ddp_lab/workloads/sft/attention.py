"""Causal attention over examples that lie end to end in one row, none of which sees another's own tokens."""

from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from ddp_lab.distributed.torch_private import causal_flash_attention
from ddp_lab.workloads.sft.fast.varlen_attention import fits, varlen_attention

PACKED = "ddp_lab_packed"  # the name under which transformers knows it; for such a name it builds no mask
_NOT_IMPLEMENTED = {"softcap": "caps its scores", "s_aux": "has sinks", "position_bias": "has a position bias"}


class Packing(NamedTuple):
    """Where the examples lie. It is worked out with the batch, so that no step has to ask the device.

    A prefix that they share lies in the row once, as the first example's beginning, and all attend to it there.
    """

    bounds: torch.Tensor  # [examples + 1] int32: each example's first token in the row, and the end of the last
    grid: torch.Tensor  # [examples, longest]: each whole example's tokens, and then its last one again
    cells: torch.Tensor  # [tokens]: each token's place in the flattened grid
    whole: torch.Tensor | None = None  # with a shared prefix: the tokens of the whole examples, end to end
    whole_bounds: torch.Tensor | None = None  # and the bounds among those
    keys_seen: torch.Tensor | None = None  # [tokens, 2] int32: the stretch of whole examples that each attends to
    seen_by: torch.Tensor | None = None  # [the whole examples' tokens, 2]: the stretch of the row that attends to each

    @classmethod
    def of(cls, lengths: list[int], longest: int | None = None, prefix: int = 0) -> "Packing":
        """`lengths` are the whole examples', and each is more than the `prefix`."""
        sizes, columns = torch.tensor(lengths)[:, None], torch.arange(longest or max(lengths))
        absent = torch.tensor([0, *[prefix] * (len(lengths) - 1)])[:, None]
        bounds = _bounds(sizes - absent)
        grid = torch.where(columns < prefix, columns, bounds[:-1, None] - absent + torch.minimum(columns, sizes - 1))
        cells = ((absent <= columns) & (columns < sizes)).flatten().nonzero()[:, 0]
        return cls(bounds, grid, cells, grid[columns < sizes], _bounds(sizes)) if prefix else cls(bounds, grid, cells)

    def with_stretches(self) -> "Packing":
        """For the lab's own kernels. They cost the host more than FlashAttention's, so they pay only in a graph."""
        bounds = self.bounds
        whole = torch.arange(len(self.cells)) if self.whole is None else self.whole
        whole_bounds = bounds if self.whole_bounds is None else self.whole_bounds
        first_key = whole_bounds[:-1].repeat_interleave(bounds.diff())
        first_query, end = (edges.repeat_interleave(whole_bounds.diff()) for edges in (bounds[:-1], bounds[1:]))
        return self._replace(
            keys_seen=torch.stack([first_key, first_key + self.positions + 1], dim=1).int(),
            seen_by=torch.stack([whole.maximum(first_query), end], dim=1).int(),
        )

    @property
    def positions(self) -> torch.Tensor:
        return self.cells % self.grid.shape[1]


def _bounds(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).int()


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, width]; the keys and values may have fewer heads
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packing: Packing | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """In the form that transformers calls. The output is [1, tokens, heads, width]."""
    if packing is None or attention_mask is not None:
        raise NotImplementedError("its layers do not pass the examples' bounds on, or make a mask of their own")
    for name, trait in _NOT_IMPLEMENTED.items():
        if others.get(name) is not None:
            raise NotImplementedError(f"its attention {trait}")
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key, value = (part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value))
    if _has_kernel(query, value, dropout):
        output = _with_the_kernel(query, key, value, packing, scaling)
    else:
        output = _on_the_grid(query, key, value, packing, dropout, scaling)
    return output.unsqueeze(0), None


def _has_kernel(query: torch.Tensor, value: torch.Tensor, dropout: float) -> bool:
    """The terms of FlashAttention's variable-length kernel."""
    width = query.shape[-1]
    fits = width == value.shape[-1] and width % 8 == 0 and width <= 256 and not dropout
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    return fits and is_half and query.is_cuda and torch.cuda.get_device_properties(query.device).major >= 8


def _with_the_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packing: Packing, scale: float | None
) -> torch.Tensor:
    key_bounds = packing.bounds
    if packing.whole is not None and packing.whole_bounds is not None:
        key, value, key_bounds = _gather(key, packing.whole), _gather(value, packing.whole), packing.whole_bounds
    keys_seen, seen_by = packing.keys_seen, packing.seen_by
    # Compiled code has Triton anyway. The trials and `verify` run uncompiled, and so check one kernel by the other.
    if keys_seen is not None and seen_by is not None and torch.compiler.is_compiling() and fits(query, key):
        return varlen_attention(query, key, value, keys_seen, seen_by, scale or query.shape[-1] ** -0.5)
    return causal_flash_attention(query, key, value, (packing.bounds, key_bounds), packing.grid.shape[1], scale)


def _gather(part: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """A shared token's gradient has a term from each example, too many to add up in 16 bits."""
    return part.float().index_select(0, tokens).to(part.dtype)


def _on_the_grid(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packing: Packing, dropout: float, scale: float | None
) -> torch.Tensor:
    """Gives each example a row, for attention alone. What fills a row comes after its tokens, so none sees it."""

    def rows(part: torch.Tensor) -> torch.Tensor:  # [tokens, heads, width] to [examples, heads, longest, width]
        spread = _gather(part, packing.grid.flatten()).unflatten(0, packing.grid.shape)
        # With fewer key heads, a GPU's float32 attention would fall back to the slowest kernel.
        return spread.repeat_interleave(query.shape[1] // part.shape[1], dim=2).transpose(1, 2)

    output = torch.nn.functional.scaled_dot_product_attention(
        rows(query), rows(key), rows(value), dropout_p=dropout, is_causal=True, scale=scale
    )
    return output.transpose(1, 2).flatten(0, 1).index_select(0, packing.cells)


AttentionInterface.register(PACKED, packed_attention)
