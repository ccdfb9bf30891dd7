"""The `precision` config group."""

from dataclasses import dataclass
from typing import Literal

from ddp_lab.core.schema import setting


@dataclass(frozen=True)
class Precision:
    parameters: Literal["float32", "bfloat16", "float16"] = setting("float32", "The weights' dtype.")
    autocast: Literal["bfloat16", "float16"] | None = setting(None, "Autocast the forward pass to this.")
    loss_scaling: bool = setting(False, "Scale the loss, and skip updates whose gradients overflow.")
    tf32: bool = setting(False, "Let float32 products use TensorFloat-32; needs an Ampere GPU or later.")

    @property
    def rounds_like(self) -> str:
        """The dtype whose mantissa its products have."""
        return self.autocast or ("float16" if self.tf32 else self.parameters)
