"""Under autocast, a weight's gradient comes out of its matrix product in float32.

torch rounds it to 16 bits there, and then spends a pass over it on widening it again.
"""

from typing import Any

import torch


def widen_weight_gradients(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear


class _Linear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not torch.is_autocast_enabled("cuda"):
            return super().forward(inputs)
        dtype = torch.get_autocast_dtype("cuda")
        return _Product.apply(inputs.to(dtype), self.weight, None if self.bias is None else self.bias.to(dtype))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight = weight.to(inputs.dtype)
        node.save_for_backward(inputs, weight)
        node.has_bias = bias is not None
        return torch.nn.functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(node: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = node.saved_tensors
        rows = gradient.flatten(0, -2)  # [tokens, outputs]
        of_weight = torch.mm(rows.T, inputs.flatten(0, -2), out_dtype=torch.float32)
        return gradient @ weight, of_weight, rows.sum(0) if node.has_bias else None
