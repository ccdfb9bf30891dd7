"""The all-to-all of sequence-parallel attention."""

from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_lab.distributed.ulysses.agreement import Agreement, Vetoed, by_rank
from ddp_lab.distributed.ulysses.base_path import GATHER_HEADS, HEADS, SCATTER_HEADS, Direction, all_to_all
from ddp_lab.distributed.ulysses.fast_path import FastPath, Stance
from ddp_lab.distributed.ulysses.mesh import PeerLost

_NAMES = {SCATTER_HEADS: "scatter_heads", GATHER_HEADS: "gather_heads"}


class Ulysses:
    """Trades a share of the sequence for a share of the heads, and back, among the n ranks of a group.

    Ranks of one host write straight into each other's memory. Where any rank cannot, all use the group's
    all-to-all, and the result is the same bit for bit. Constructing it and each call are collective.

    Args:
        group: Any process group; by default, all ranks.
        fast_path: "off" on any rank keeps all on the group's all-to-all.
        max_window_bytes: The most that this rank sets aside. Larger tensors take the group's all-to-all.
        timeout_s: How long to wait for a peer that lives but does not call.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        fast_path: Literal["auto", "off"] = "auto",
        max_window_bytes: int = 256 * 2**20,
        timeout_s: float = 600.0,
    ) -> None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not in this group. Construct Ulysses on its members only.")
        self._group: dist.ProcessGroup | None = group or dist.group.WORLD
        assert self._group is not None
        self._max_window_bytes = max_window_bytes
        self._agreement = Agreement(self._group, timeout_s)
        try:
            self._agreement.attempt("Checking the arguments", lambda: _check_arguments(fast_path, max_window_bytes))
        except Vetoed as veto:
            self._agreement.close()
            raise ValueError(str(veto)) from None
        self._fast = FastPath(self._agreement, wanted=fast_path == "auto")

    def scatter_heads(self, tensor: Tensor) -> Tensor:
        """[batch, sequence/n, heads, dim] to [batch, sequence, heads/n, dim]. Differentiable."""
        return self._apply(tensor, SCATTER_HEADS)

    def gather_heads(self, tensor: Tensor) -> Tensor:
        """[batch, sequence, heads/n, dim] to [batch, sequence/n, heads, dim]. Differentiable."""
        return self._apply(tensor, GATHER_HEADS)

    @property
    def armed(self) -> bool:
        """Whether this rank holds a window."""
        return self._fast.armed

    @property
    def fallback_reason(self) -> str | None:
        """Why the fast path is disabled, or else why the last call left it. The same on all ranks."""
        return self._fast.fallback_reason

    def close(self) -> None:
        """Free the window and the sockets. It waits for no peer, so it is safe in a `finally`."""
        if self._group is not None:
            self._group = None
            self._fast.release()
            self._agreement.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a model share it, since making another is collective."""
        return self

    def _apply(self, tensor: Tensor, direction: Direction) -> Tensor:
        if torch.compiler.is_compiling():  # not as a decorator, which would import the compiler for everyone
            return torch.compiler.disable(self._apply)(tensor, direction)
        return _Exchange.apply(tensor, self, direction, False)

    def _exchange(self, tensor: Tensor, direction: Direction, any_layout: bool) -> Tensor:
        group, name = self._group, _NAMES[direction]
        if group is None:
            raise RuntimeError(f"{name} was called on a Ulysses that is closed. Close it after the backward pass.")

        def ballot() -> tuple[str, tuple[Any, ...]]:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
            stance = self._fast.stance(tensor, self._max_window_bytes, any_layout)
            return f"{list(tensor.shape)} {tensor.dtype} ({tensor.device.type})", tuple(stance)

        try:
            inputs, stances = zip(*self._agreement.attempt(name, ballot), strict=True)
        except Vetoed as veto:
            raise ValueError(str(veto)) from None
        if len(set(inputs)) > 1:
            raise ValueError(
                f"{name} needs the same shape, dtype and kind of device on all ranks, "
                f"but got {by_rank(dict(enumerate(inputs)))}."
            )
        # From here on all ranks have the same shape, so what one raises all do.
        _check_shape(tensor, direction, len(inputs))
        if not tensor.numel():
            return tensor.new_empty(direction.output_shape(tensor, len(inputs)))
        output = self._fast.exchange(tensor, direction, [Stance(*stance) for stance in stances])
        return all_to_all(tensor, direction, group) if output is None else output


class _Exchange(torch.autograd.Function):
    """The exchange only moves elements, so its gradient is the exchange back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ulysses: Ulysses, direction: Direction, any_layout: bool) -> Tensor:
        ctx.ulysses, ctx.direction = ulysses, direction
        try:
            # Detached from any view: autograd forbids changing in place a view that was made in here.
            return ulysses._exchange(tensor, direction, any_layout).detach()
        except PeerLost:
            ulysses.close()
            raise

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        # The caller has no say in a gradient's layout, and attention's are often transposed.
        return _Exchange.apply(gradient, ctx.ulysses, ctx.direction.reversed(), True), None, None, None


def _check_arguments(fast_path: str, max_window_bytes: int) -> None:
    if fast_path not in ("auto", "off"):
        raise ValueError(f"fast_path={fast_path!r} is neither 'auto' nor 'off'")
    if not isinstance(max_window_bytes, int) or max_window_bytes < 0:
        raise ValueError(f"max_window_bytes={max_window_bytes!r} is no whole number of bytes")


def _check_shape(tensor: Tensor, direction: Direction, ranks: int) -> None:
    name, shape = _NAMES[direction], list(tensor.shape)
    if len(shape) != 4:
        raise ValueError(f"{name} needs a tensor of [batch, sequence, heads, dim], but got {shape}.")
    if shape[direction.scatter] % ranks:
        what = "heads" if direction.scatter == HEADS else "tokens"
        raise ValueError(
            f"{name} cannot divide the {shape[direction.scatter]} {what} of {shape} among {ranks} ranks. "
            f"Use a multiple of {ranks}."
        )
