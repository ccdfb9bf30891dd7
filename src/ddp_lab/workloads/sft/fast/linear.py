"""Linear layers under autocast, without the passes over memory that torch spends on casting and copying.

A weight may come rounded already. Its gradient leaves the product in float32, in its DDP bucket if that is on offer.
"""

from typing import Any

import torch

from ddp_lab.workloads.sft.fast.places import take_place


class Linear(torch.nn.Linear):
    rounded: torch.Tensor | None = None  # the weight in autocast's dtype, where something keeps that up to date
    asks_for_place: bool = False  # which costs the host time, unless a graph replays the pass

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = self.trained_weight()
        if not torch.is_autocast_enabled(inputs.device.type):
            return torch.nn.functional.linear(inputs, weight, self.bias)
        dtype = torch.get_autocast_dtype(inputs.device.type)
        rounded = weight.detach().to(dtype) if self.rounded is None else self.rounded
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Product.apply(inputs.to(dtype), weight, rounded, bias, self.asks_for_place)

    def trained_weight(self) -> torch.Tensor:
        return self.weight

    def __reduce__(self) -> tuple[Any, ...]:
        return copied_as(torch.nn.Linear, self)


def copied_as(kind: type[torch.nn.Module], module: torch.nn.Module) -> tuple[Any, ...]:
    """For `__reduce__`. A copy is torch's own layer again, so that `verify` checks the one by the other."""
    state = {name: value for name, value in module.__getstate__().items() if name not in ("rounded", "passed_on")}
    return object.__new__, (kind,), state


def replace_linear_layers(model: torch.nn.Module, ask_for_places: bool = False) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear
            vars(module)["asks_for_place"] = ask_for_places


class _Product(torch.autograd.Function):
    """Computes with `rounded`, and gives the gradient to `weight`."""

    @staticmethod
    def forward(
        node: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        rounded: torch.Tensor,
        bias: torch.Tensor | None,
        asks_for_place: bool,
    ) -> torch.Tensor:
        node.save_for_backward(inputs, weight, rounded)
        node.has_bias, node.asks_for_place = bias is not None, asks_for_place
        return torch.nn.functional.linear(inputs, rounded, bias)

    @staticmethod
    def backward(node: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, rounded = node.saved_tensors
        rows, inputs = gradient.reshape(-1, len(weight)), inputs.reshape(-1, weight.shape[1])  # one for each token
        if node.asks_for_place:
            of_weight = torch.ops.ddp_lab.weight_gradient(rows, inputs, weight)
        else:
            of_weight = torch.mm(rows.T, inputs, out_dtype=torch.float32)
        return gradient @ rounded, of_weight, None, rows.sum(0) if node.has_bias else None, None


# An operator, so that compiled code asks for the place each time it runs.
torch.library.define(
    "ddp_lab::weight_gradient",
    "(Tensor rows, Tensor inputs, Tensor weight) -> Tensor",
    tags=[torch.Tag.flexible_layout],  # else Inductor writes `rows` twice, once for each product
)


@torch.library.impl("ddp_lab::weight_gradient", "default")
def _weight_gradient(rows: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if (place := take_place(weight)) is not None:
        return torch.mm(rows.T, inputs, out_dtype=torch.float32, out=place)
    return torch.mm(rows.T, inputs, out_dtype=torch.float32)


@torch.library.register_fake("ddp_lab::weight_gradient")
def _its_shape(rows: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return rows.new_empty(weight.shape, dtype=torch.float32)
