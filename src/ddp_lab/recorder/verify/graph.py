"""What the autograd graph of a loss tells: how coarse its arithmetic is, and what it was divided by."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

TF32_EPS = 2.0**-10
_MEAN, _SUM = 1, 2  # torch's numbers for a loss's `reduction`


def eps_of(roots: Sequence[Tensor]) -> float:
    coarsest = 0.0
    for node in _nodes(roots):
        for output in node._input_metadata:
            coarsest = max(coarsest, torch.finfo(output.dtype).eps if output.dtype.is_floating_point else 0.0)
        if roots[0].is_cuda and _may_use_tf32(node.name()):
            coarsest = max(coarsest, TF32_EPS)
    return coarsest


def divisors_of(roots: Sequence[Tensor]) -> dict[str, float]:
    """The number of terms of each mean, and each number that a sum was divided by, on the loss's last stretch."""
    found, seen = {}, Counter[str]()
    for node in _nodes(roots, only_scalars=True):
        seen[name := node.name()] += 1
        if (divisor := _divisor(node, name)) is not None and math.isfinite(divisor):
            found[f"{name} {seen[name]}"] = divisor
    return found


def constants_of(roots: Sequence[Tensor]) -> list[float]:
    """What each sum in the loss was divided by in all, where that was only Python's numbers and no mean or tensor."""
    found, seen = [], {None}
    waiting: list[tuple[Any, list[float]]] = [(root.grad_fn, []) for root in roots]
    while waiting:
        node, numbers = waiting.pop()
        if node in seen or not any(map(_is_scalar, node._input_metadata)):
            continue
        seen.add(node)
        if (divisor := _divisor(node, name := node.name())) is not None:
            if not name.startswith("DivBackward") or not _was_number(_saved(node, "other")):
                continue
            numbers = [*numbers, divisor]
        if name.startswith("SumBackward") or getattr(node, "_saved_reduction", None) == _SUM:
            found += [math.prod(numbers)] if numbers else []
        else:
            waiting += [(following, numbers) for following, _ in node.next_functions]
    return [each for each in found if math.isfinite(each)]


def _was_number(saved: Any) -> bool:
    """Autograd saves a Python number as a tensor, but that still gives way to any tensor's dtype."""
    if not isinstance(saved, Tensor):
        return True
    narrow = torch.zeros((), dtype=torch.float16 if saved.is_floating_point() else torch.int8)
    return torch.result_type(saved, narrow) == narrow.dtype != saved.dtype


def _nodes(roots: Sequence[Tensor], only_scalars: bool = False) -> Iterator[Any]:
    waiting: list[Any] = [root.grad_fn for root in roots]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if not only_scalars or any(map(_is_scalar, node._input_metadata)):  # DDP passes all outputs through one node
            yield node
            waiting += [following for following, _ in node.next_functions]


def _is_scalar(output: Any) -> bool:
    return not output.is_nested_tensor and math.prod(output.shape) == 1


def _may_use_tf32(name: str) -> bool:
    is_cudnn = name.startswith(("Convolution", "Cudnn", "CompiledFunction"))
    return "tf32" in (torch.backends.cuda.matmul.fp32_precision, is_cudnn and torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]


def _divisor(node: Any, name: str) -> float | None:
    if name.startswith("DivBackward"):
        other = _saved(node, "other")
        return None if other is None or getattr(other, "requires_grad", False) else float(other)
    if name.startswith("MeanBackward"):
        return float(node._saved_self_sym_numel)
    if getattr(node, "_saved_reduction", None) != _MEAN:
        return None
    if name.startswith("NllLoss"):
        weight = _saved(node, "total_weight")
        return None if weight is None else float(weight)
    terms = _saved(node, "self")
    return None if terms is None else float(terms.numel())


def _saved(node: Any, name: str) -> Any:
    """None where reading it would run a checkpointed forward pass again."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return None if raw is not None and raw.unpack_hook else getattr(node, f"_saved_{name}", None)
