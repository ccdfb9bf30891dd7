"""AdamW's update of one tensor, in Triton. Only a GPU's torch brings that, so this is imported when it is needed."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


def update_matrix(
    weight: torch.Tensor,
    rounded: torch.Tensor,
    gradient: torch.Tensor,
    moments: tuple[torch.Tensor, torch.Tensor],
    corrections: torch.Tensor,
    squares: torch.Tensor,
    settings: tuple[float, ...],
) -> None:
    """All are contiguous. `squares` gets the gradient's sum of squares for each BLOCK."""
    _update[(len(squares),)](
        weight, rounded, gradient, *moments, corrections, squares, weight.numel(), *settings, BLOCK
    )


@triton.jit(do_not_specialize_on_alignment=["corrections", "squares"])
def _update(
    weights,
    rounded,
    gradients,
    means,
    variances,
    corrections,  # the step's size, and the root of the second moment's bias
    squares,
    count,
    decay,
    mean_rate,
    variance_rate,
    epsilon,
    block: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = at < count
    gradient = tl.load(gradients + at, inside, other=0.0)
    weight = tl.load(weights + at, inside)
    mean = tl.load(means + at, inside)
    variance = tl.load(variances + at, inside)

    mean += mean_rate * (gradient - mean)
    variance = (1 - variance_rate) * variance + variance_rate * gradient * gradient
    weight -= decay * weight
    weight -= tl.load(corrections) * mean / (tl.sqrt_rn(variance) / tl.load(corrections + 1) + epsilon)

    tl.store(weights + at, weight, inside)
    tl.store(rounded + at, weight.to(rounded.dtype.element_ty), inside)
    tl.store(means + at, mean, inside)
    tl.store(variances + at, variance, inside)
    tl.store(squares + tl.program_id(0), tl.sum(gradient * gradient))
