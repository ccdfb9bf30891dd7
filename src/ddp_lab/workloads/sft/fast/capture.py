"""Captures a loss and its gradients as CUDA graphs: one for the forward pass, and several for the backward pass."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ddp_lab.distributed.torch_private import borrowed
from ddp_lab.workloads.sft.fast.places import offering

_MOST_PIECES = 64


@dataclass
class Piece:
    """A stretch of the backward pass, and the gradients that are complete after it."""

    graph: torch.cuda.CUDAGraph
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class Capture:
    """Its gradients lie in their places or in the pool, and last until the next replay of any capture there."""

    forward: torch.cuda.CUDAGraph
    loss: torch.Tensor
    loss_gradient: torch.Tensor  # what the backward pass starts from
    backward: list[Piece]
    stream: torch.cuda.Stream


def capture(
    compute_loss: Callable[[], torch.Tensor],
    leaves: dict[str, torch.nn.Parameter],
    pool: Any,
    places: dict[str, torch.Tensor],
) -> Capture:
    """The current stream must be a side stream, on which the same passes have run before."""
    recording = _Recording(pool, sum(leaf.nbytes for leaf in leaves.values()) // _MOST_PIECES)
    loss_gradient = torch.ones((), device="cuda")
    # A capture must end on the thread that began it, so the backward pass stays on this one.
    with recording, offering(leaves, places), ExitStack() as hooks, torch.autograd.set_multithreading_enabled(False):
        loss = compute_loss().float()
        recording.cut()
        for name, leaf in leaves.items():
            hooks.enter_context(leaf.register_hook(partial(recording.add, name)))
        for node in _operations_behind(loss):
            hooks.enter_context(node.register_prehook(lambda _gradients: recording.cut_if_full()))
        torch.autograd.grad(loss, list(leaves.values()), loss_gradient, allow_unused=True)
    forward, *backward = recording.pieces
    for piece in backward:
        piece.gradients = {name: _kept(gradient, places.get(name)) for name, gradient in piece.gradients.items()}
    return Capture(forward.graph, loss.detach(), loss_gradient, backward, torch.cuda.current_stream())


class _Recording:
    def __init__(self, pool: Any, piece_bytes: int) -> None:
        self._pool, self._piece_bytes = pool, piece_bytes
        self.pieces: list[Piece] = []

    def __enter__(self) -> None:
        self._begin()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(RuntimeError) if kind else nullcontext():  # a second error would only hide the cause
            self._end()

    def add(self, name: str, gradient: torch.Tensor) -> None:
        self.pieces[-1].gradients[name] = gradient

    def cut_if_full(self) -> None:
        if sum(gradient.nbytes for gradient in self.pieces[-1].gradients.values()) > self._piece_bytes:
            self.cut()

    def cut(self) -> None:
        self._end()
        self._begin()

    def _begin(self) -> None:
        self.pieces.append(Piece(torch.cuda.CUDAGraph()))
        # By default a CUDA call of any other thread, such as NCCL's watchdog, would break the capture.
        self.pieces[-1].graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a stretch may only make views
            self.pieces[-1].graph.capture_end()


def _kept(gradient: torch.Tensor, place: torch.Tensor | None) -> torch.Tensor:
    """DDP knows a place by its storage. Owning a gradient in the pool would keep later captures from its memory."""
    return place if place is not None and place.data_ptr() == gradient.data_ptr() else borrowed(gradient)


def _operations_behind(loss: torch.Tensor) -> Iterator[Any]:
    """The nodes of its autograd graph, but for the parameters' own."""
    frontier, seen = [loss.grad_fn], set()
    while frontier:
        node = frontier.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            frontier += [successor for successor, _ in node.next_functions]
            yield node
