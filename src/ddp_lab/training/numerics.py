"""Applies the job's precision to the model, the batches and the forward pass."""

from typing import Any

import torch

from ddp_lab.core.errors import Unsupported
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.training.context import Context


def require_hardware(ctx: Context) -> None:
    """Raises Unsupported if this rank's device cannot compute in the job's precision."""
    precision, on_gpu = ctx.precision, ctx.device.type == "cuda"
    is_ampere = on_gpu and torch.cuda.get_device_capability(ctx.device) >= (8, 0)
    needs_ampere = precision.tf32 or (on_gpu and "bfloat16" in (precision.parameters, precision.autocast))
    if needs_ampere and not is_ampere:
        raise Unsupported(
            f"precision={ctx.job.precision.name} needs an Ampere GPU or later, and this rank runs on "
            f"{torch.cuda.get_device_name(ctx.device) if on_gpu else 'the CPU'}. Use precision=fp32."
        )


class Numerics:
    def __init__(self, ctx: Context) -> None:
        require_hardware(ctx)
        precision, self._device, self._dtype = ctx.precision, ctx.device, ctx.dtype
        # torch's default lets convolutions use TF32, and then fp32 would not be what it says.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision.tf32
        self._autocast_dtype = getattr(torch, precision.autocast) if precision.autocast else None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None)

    def place_model(self, model: torch.nn.Module) -> torch.nn.Module:
        return self.cast_model(model).to(self._device)

    def cast_model(self, model: torch.nn.Module) -> torch.nn.Module:
        # A model that was built in the right dtype may keep some buffers in float32 on purpose.
        if any(p.is_floating_point() and p.dtype != self._dtype for p in model.parameters()):
            model = model.to(self._dtype)
        return model

    def place(self, data: Any) -> Any:
        """A batch's tensors on the device, and its floating-point ones in the weights' dtype."""

        def move(tensor: torch.Tensor) -> torch.Tensor:
            dtype = self._dtype if tensor.is_floating_point() else None
            return tensor.to(self._device, dtype, non_blocking=self._device.type == "cuda")

        return map_tensors(move, data)
