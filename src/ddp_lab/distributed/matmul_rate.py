"""How fast a device multiplies matrices: the ceiling that a training step's arithmetic is held against."""

import time

import torch

from ddp_lab.distributed.instant import Instant

_WIDTHS = {"cpu": (128, 256, 512, 1024), "cuda": (1024, 4096, 8192)}
_BURST_MS = 10.0


def matmul_tflops(device: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """The best rate of square products, in TFLOP/s, over about `seconds`.

    It uses the process's present thread count and TF32 setting, and leaves torch's random state alone.
    """
    # Random values, since a GPU draws less power on zeros and so runs them faster.
    generator = torch.Generator(device).manual_seed(0)
    for width in _WIDTHS[device.type]:
        left, right, out = (torch.randn(width, width, generator=generator, device=device).to(dtype) for _ in range(3))
        _burst_ms(left, right, out, 1)  # loads the kernel
        once_ms = _burst_ms(left, right, out, 1)
        if once_ms > _BURST_MS:  # a dtype that is only emulated would take minutes at full width
            break
    products = max(1, round(_BURST_MS / once_ms))
    best_ms, deadline = once_ms, time.monotonic() + seconds
    while time.monotonic() < deadline:
        best_ms = min(best_ms, _burst_ms(left, right, out, products) / products)
    return 2 * width**3 / best_ms / 1e9


def _burst_ms(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, products: int) -> float:
    start = Instant(out.device)
    for _ in range(products):
        torch.mm(left, right, out=out)
    return Instant(out.device).ms_since(start)
