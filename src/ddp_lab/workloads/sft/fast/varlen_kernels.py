"""Attention in Triton, where each query sees one stretch of keys, and those stretches move forward with the queries.

The arithmetic is FlashAttention's: an online softmax, and a backward pass that computes the scores again. The tiles
differ. A row of one is a token in one of the heads that share a key head, and the tiles run on across the examples.
So on short examples few scores are masked, and no tile is half empty.

Queries are [tokens, heads, width] and keys [keys, key heads, width], both contiguous. A tile that would pass the end
repeats the last row, which then is computed and stored more than once.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

# The fastest on an H200, for examples of about 200 tokens.
_FORWARD = {"tile_rows": 64, "tile_keys": 32, "num_warps": 4, "num_stages": 3}
_OF_QUERIES = {"tile_rows": 64, "tile_keys": 32, "num_warps": 4, "num_stages": 2}
_OF_KEYS = {"tile_rows": 64, "tile_keys": 64, "num_warps": 4, "num_stages": 2}
_LOG2_E = tl.constexpr(math.log2(math.e))


def forward(inputs: Sequence[Tensor], scale: float, outputs: Sequence[Tensor]) -> None:
    """`inputs` are those of `varlen_attention`. `outputs` are its own, and the log of each row's softmax total."""
    query, key, value, keys_seen, _ = inputs
    rows, shape = _layout(query, key)
    grid = triton.cdiv(rows, _FORWARD["tile_rows"]), key.shape[1]
    _forward[grid](query, key, value, keys_seen, *outputs, rows, scale, *shape, **_FORWARD)


def backward(
    gradient: Tensor, inputs: Sequence[Tensor], scale: float, outputs: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    """`results` are the gradients: the query's, and parts that add up to the key's and the value's."""
    (query, key, value, keys_seen, seen_by), (output, log_totals) = inputs, outputs
    (rows, shape), (of_query, of_key, of_value) = _layout(query, key), results
    shared = gradient, query, key, value, log_totals, torch.empty_like(log_totals)
    grid = triton.cdiv(rows, _OF_QUERIES["tile_rows"]), key.shape[1]
    _of_queries[grid](*shared, keys_seen, output, of_query, rows, scale, *shape, **_OF_QUERIES)
    parts = triton.cdiv(len(key), _OF_KEYS["tile_keys"]), key.shape[1], len(of_key)
    _of_keys[parts](*shared, seen_by, of_key, of_value, rows, len(key), scale, *shape, **_OF_KEYS)


def _layout(query: Tensor, key: Tensor) -> tuple[int, tuple[int, int, int]]:
    """The rows of a key head; and the key heads, the heads that share one, and their width."""
    group = query.shape[1] // key.shape[1]
    return len(query) * group, (key.shape[1], group, key.shape[2])


@triton.jit
def _cells(rows, heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr):
    """Where these rows of this program's key head lie. Keys are rows with a group of one."""
    vectors = (rows // group * heads + tl.program_id(1)) * group + rows % group
    return vectors[:, None] * width + tl.arange(0, width)[None, :]


@triton.jit
def _stretches(table, index):
    return tl.load(table + 2 * index), tl.load(table + 2 * index + 1)


@triton.jit
def _scores(left, right, first, end, columns, scale):
    """In base 2, and masked outside each row's stretch."""
    is_seen = (first[:, None] <= columns[None, :]) & (columns[None, :] < end[:, None])
    return tl.where(is_seen, tl.dot(left, tl.trans(right)) * (scale * _LOG2_E), -math.inf)


@triton.jit(do_not_specialize=["row_count"])
def _forward(
    queries, keys, values, keys_seen, outputs, log_totals, row_count, scale,
    heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr, tile_rows: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), row_count - 1)
    own = _cells(rows, heads, group, width)
    query = tl.load(queries + own)
    first, end = _stretches(keys_seen, rows // group)
    stop = tl.max(end)

    highest = tl.full([tile_rows], -1e30, tl.float32)  # finite, since a row's first tiles may be masked whole
    total = tl.zeros([tile_rows], tl.float32)
    output = tl.zeros([tile_rows, width], tl.float32)
    for start in range(tl.min(first), stop, tile_keys):
        columns = start + tl.arange(0, tile_keys)
        other = _cells(tl.minimum(columns, stop - 1), heads, 1, width)
        scores = _scores(query, tl.load(keys + other), first, end, columns, scale)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        output = tl.dot(weights.to(query.dtype), tl.load(values + other), output * fading[:, None])
        highest, total = higher, total * fading + tl.sum(weights, 1)

    tl.store(outputs + own, (output / total[:, None]).to(query.dtype))
    tl.store(log_totals + tl.program_id(1) * row_count + rows, highest + tl.log2(total))


@triton.jit(do_not_specialize=["row_count"])
def _of_queries(
    gradients, queries, keys, values, log_totals, means, keys_seen, outputs, results, row_count, scale,
    heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr, tile_rows: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """It also writes `means`: the weighted mean of each row's gradients for its weights, which `_of_keys` needs."""
    rows = tl.minimum(tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), row_count - 1)
    own = _cells(rows, heads, group, width)
    query, gradient = tl.load(queries + own), tl.load(gradients + own)
    first, end = _stretches(keys_seen, rows // group)
    stop = tl.max(end)
    log_total = tl.load(log_totals + tl.program_id(1) * row_count + rows)
    mean = tl.sum(gradient.to(tl.float32) * tl.load(outputs + own).to(tl.float32), 1)
    tl.store(means + tl.program_id(1) * row_count + rows, mean)

    result = tl.zeros([tile_rows, width], tl.float32)
    for start in range(tl.min(first), stop, tile_keys):
        columns = start + tl.arange(0, tile_keys)
        other = _cells(tl.minimum(columns, stop - 1), heads, 1, width)
        key = tl.load(keys + other)
        weights = tl.exp2(_scores(query, key, first, end, columns, scale) - log_total[:, None])
        of_scores = weights * (tl.dot(gradient, tl.trans(tl.load(values + other))) - mean[:, None])
        result = tl.dot(of_scores.to(key.dtype), key, result)

    tl.store(results + own, (result * scale).to(query.dtype))


@triton.jit(do_not_specialize=["row_count", "key_count"])
def _of_keys(
    gradients, queries, keys, values, log_totals, means, seen_by, of_keys, of_values, row_count, key_count, scale,
    heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr, tile_rows: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """The programs along the third axis take turns at the rows that see these keys, and each writes a part."""
    index = tl.minimum(tl.program_id(0) * tile_keys + tl.arange(0, tile_keys), key_count - 1)
    own = _cells(index, heads, 1, width)
    key, value = tl.load(keys + own), tl.load(values + own)
    first, end = _stretches(seen_by, index)
    first, end = first * group, end * group
    stop = tl.max(end)

    of_key = tl.zeros([tile_keys, width], tl.float32)
    of_value = tl.zeros([tile_keys, width], tl.float32)
    for start in range(tl.min(first) + tl.program_id(2) * tile_rows, stop, tl.num_programs(2) * tile_rows):
        columns = start + tl.arange(0, tile_rows)
        rows = tl.minimum(columns, stop - 1)
        other = _cells(rows, heads, group, width)
        query, gradient = tl.load(queries + other), tl.load(gradients + other)
        log_total = tl.load(log_totals + tl.program_id(1) * row_count + rows)
        mean = tl.load(means + tl.program_id(1) * row_count + rows)
        weights = tl.exp2(_scores(key, query, first, end, columns, scale) - log_total[None, :])
        of_value = tl.dot(weights.to(key.dtype), gradient, of_value)
        of_scores = weights * (tl.dot(value, tl.trans(gradient)) - mean[None, :])
        of_key = tl.dot(of_scores.to(key.dtype), query, of_key)

    part = tl.program_id(2).to(tl.int64) * key_count * heads * width
    tl.store(of_keys + part + own, (of_key * scale).to(key.dtype))
    tl.store(of_values + part + own, of_value.to(key.dtype))
