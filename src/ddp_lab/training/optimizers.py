"""Optimizers that work in every precision."""

import torch


class MeasuresNorm:
    """An optimizer whose step also takes the gradients' norm, which spares the loop a pass over them."""

    gradient_norm: torch.Tensor  # in the last step


def adamw(
    model: torch.nn.Module, learning_rate: float, dtype: torch.dtype, fused: bool = False
) -> torch.optim.Optimizer:
    # In float16 the second moment of a gradient below 0.008 rounds to zero. Epsilon must stand in
    # for it, or the update is many times the learning rate, and at the default epsilon infinite.
    epsilon = 1e-2 if dtype == torch.float16 else 1e-8
    trainable = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(trainable, lr=learning_rate, eps=epsilon, fused=fused or None)
