"""Each pair of a ReduceOp and a dtype: done by MPI where it has the type, and else by torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from mpi4py import MPI
from torch import Tensor

_DATATYPES = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
}  # not the narrow integers: some libraries' vector code saturates where torch wraps around
_OPERATIONS: dict[str, tuple[MPI.Op, Callable[..., Tensor]]] = {
    "sum": (MPI.SUM, torch.add),
    "avg": (MPI.SUM, torch.add),
    "product": (MPI.PROD, torch.mul),
    "min": (MPI.MIN, torch.minimum),
    "max": (MPI.MAX, torch.maximum),
    "band": (MPI.BAND, torch.bitwise_and),
    "bor": (MPI.BOR, torch.bitwise_or),
    "bxor": (MPI.BXOR, torch.bitwise_xor),
}


@dataclass(frozen=True)
class Reduction:
    datatype: MPI.Datatype | None
    op: MPI.Op
    step: Callable[..., Tensor]
    averages: bool

    def finish(self, total: Tensor, ranks: int) -> None:
        if self.averages:
            with torch.inference_mode():
                total.div_(ranks, rounding_mode=None if total.is_floating_point() else "trunc")

    def combine(self, rows: Tensor) -> Tensor:
        """Reduce [ranks, n] to [n] in the order of the ranks, 16-bit floats in float32."""
        is_one_step = len(rows) == 2 and not self.averages  # that rounds once anyway, and needs no copy
        widens = rows.is_floating_point() and rows.itemsize < 4 and not is_one_step
        with torch.inference_mode():
            total = rows[0].float() if widens else rows[0]
            for row in rows[1:]:
                self.step(total, row.to(total.dtype), out=total)
        self.finish(total, len(rows))
        return total


@functools.cache
def reduction_of(name: str, dtype: torch.dtype) -> Reduction:
    is_bitwise = name.startswith("b")
    if name not in _OPERATIONS or dtype.is_complex or (is_bitwise and dtype.is_floating_point):
        raise ValueError(f"backend=mpi has no ReduceOp.{name.upper()} for {dtype}")
    return Reduction(_DATATYPES.get(dtype), *_OPERATIONS[name], averages=name == "avg")
