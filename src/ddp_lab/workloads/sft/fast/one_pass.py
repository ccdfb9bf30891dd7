"""An AdamW that also does the two other jobs that read every weight or gradient in a step under autocast.

While its kernel holds an element, it rounds the new weight for the next forward pass and adds to the gradient's norm.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

from ddp_lab.distributed.torch_private import count_up, version_of
from ddp_lab.training.optimizers import MeasuresNorm

_ALIGNMENT = 16  # Triton compiles anew for a length or an address that is no multiple of this


class AdamW(torch.optim.AdamW, MeasuresNorm):
    """Has the state and the name of torch's fused AdamW, so that either resumes from the other's checkpoint.

    Its own kernel updates the `matrices`, and torch's the other parameters. It cannot skip an update for a loss scaler.
    """

    def __init__(
        self, parameters: Iterable[torch.Tensor], lr: float, matrices: Iterable[torch.Tensor], dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, lr=lr, fused=True)
        fitting = (w for w in matrices if w.requires_grad and w.is_contiguous() and w.numel() % _ALIGNMENT == 0)
        self.rounded = {weight: weight.detach().to(dtype) for weight in fitting}
        self._versions = {weight: version_of(weight) for weight in self.rounded}
        self.gradient_norm = torch.zeros(())

    def refresh_rounded(self) -> None:
        """Before a forward pass. It catches up with what else has changed a weight, such as a resume or a fault."""
        for weight, rounded in self.rounded.items():
            if (version := version_of(weight)) != self._versions[weight]:
                rounded.copy_(weight.detach())
                self._versions[weight] = version

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.update()

    @torch.no_grad()
    def update(self) -> None:
        """The step, without the hooks that torch calls around one."""
        (group,) = self.param_groups
        updated = [p for p in group["params"] if p.grad is not None]
        for p in updated:
            if not self.state[p]:
                self.state[p].update(step=p.new_zeros(()), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        matrices, others = [p for p in updated if p in self.rounded], [p for p in updated if p not in self.rounded]
        norms = [self._update_matrices(matrices, group)] if matrices else []
        norms += [self._update_others(others, group)] if others else []
        self.gradient_norm = torch.nn.utils.get_total_norm(norms)

    def _update_matrices(self, weights: Sequence[Any], group: dict[str, Any]) -> torch.Tensor:
        from ddp_lab.workloads.sft.fast.adamw_kernel import BLOCK, update_matrix

        lr, (beta1, beta2), states = group["lr"], group["betas"], [self.state[weight] for weight in weights]
        counts = [state["step"] for state in states]
        count_up(counts)
        steps = torch.stack(counts).double()  # they stay on the device, as torch's do
        corrections = torch.stack([lr / (1 - beta1**steps), (1 - beta2**steps).sqrt()], dim=1).float()
        settings = lr * group["weight_decay"], 1 - beta1, 1 - beta2, group["eps"]
        blocks = [-(-weight.numel() // BLOCK) for weight in weights]
        squares = corrections.new_empty(sum(blocks))
        for weight, state, correction, own in zip(weights, states, corrections, squares.split(blocks), strict=True):
            # A gradient may lie anywhere in its bucket.
            gradient = weight.grad.clone() if weight.grad.data_ptr() % _ALIGNMENT else weight.grad
            moments = state["exp_avg"], state["exp_avg_sq"]
            update_matrix(weight, self.rounded[weight], gradient, moments, correction, own, settings)
        return squares.sum().sqrt()

    def _update_others(self, parameters: list[Any], group: dict[str, Any]) -> torch.Tensor:
        gradients, (beta1, beta2) = [p.grad for p in parameters], group["betas"]
        means, variances, steps = (
            [self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        settings = {key: group[key] for key in ("fused", "amsgrad", "lr", "weight_decay", "eps", "maximize")}
        adamw(parameters, gradients, means, variances, [], steps, beta1=beta1, beta2=beta2, **settings)
        return torch.nn.utils.get_total_norm(gradients)


def try_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """Compiles it, so that no step does. Raises whatever Triton raises where it cannot."""
    weight = torch.nn.Parameter(torch.zeros(_ALIGNMENT, device=device))
    weight.grad = torch.zeros_like(weight)
    AdamW([weight], 1.0, [weight], dtype).update()
