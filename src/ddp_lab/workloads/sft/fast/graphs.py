"""Replays a model's passes from CUDA graphs, so that the GPU does not wait for a host that launches kernel by kernel.

DDP stays outside the graphs. Each piece of the backward pass hands its gradients to autograd before the next is
queued, so buckets are reduced, overlapped and recorded as in any other step.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ddp_lab.core.job import Job
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.wrapper import Wrapper
from ddp_lab.workloads.sft.fast.capture import Capture, Piece, capture

LossOf = Callable[[torch.nn.Module, Any], torch.Tensor]  # the model and a batch's data
_Shapes = tuple[torch.Size, ...]
_PASSES_TO_SETTLE = 3  # DDP rebuilds its buckets before the second, or under static_graph the third


def can_fill_buckets(job: Job) -> bool:
    """A kernel overwrites its place and adds nothing to it. PowerSGD would count the passes that find the places."""
    return bool(job.gradient_as_bucket_view) and job.grad_accum == 1 and job.comm_hook != "powersgd"


class GraphedLoss(Hooks):
    """Stands in for `loss_of`. Before the first step it captures the passes of each of `specimens`' shapes.

    A forward pass must be followed by its backward pass before the next, since all shapes share their memory.
    """

    def __init__(self, ctx: Context, loss_of: LossOf) -> None:
        self._ctx, self._loss_of, self._numerics = ctx, loss_of, Numerics(ctx)
        self.specimens: Iterable[Any] = ()
        self.fills_buckets = False  # offers the kernels their gradients' places; see `can_fill_buckets`
        self._model: Wrapper | None = None
        self._captures: dict[_Shapes, tuple[Any, Capture]] = {}  # with the data that the graphs read
        self._last: Capture | None = None

    def model_wrapped(self, model: Wrapper) -> None:
        """A resume must rehearse with the graphs: DDP orders its buckets by how the pieces hand their gradients on."""
        ctx, began = self._ctx, time.perf_counter()
        self._model, self._parameters = model, dict(model.module.named_parameters())
        # The same memory under other names: DDP's hooks on the parameters belong to another stream.
        self._leaves = {n: torch.nn.Parameter(p.detach()) for n, p in self._parameters.items() if p.requires_grad}
        self._scoring, self._stream = _Scoring(model.module, self._loss_of), torch.cuda.Stream()

        one_of_each = {_shapes(data): data for data in self.specimens}
        # The largest first, so that the others fit into its memory.
        batches = sorted(map(self._numerics.place, one_of_each.values()), key=_elements, reverse=True)
        with _leaving_no_trace(model.module, ctx.device):
            self._warm_up(batches)
            self._capture(batches, self._find_places(model, batches[-1]) if self.fills_buckets else {})
        ctx.add_metrics(cuda_graph_shapes=len(batches), cuda_graph_setup_s=round(time.perf_counter() - began, 3))
        ctx.wait_for_all()  # the ranks have other shapes, and not equally many

    def __call__(self, model: torch.nn.Module, data: Any) -> torch.Tensor:
        # `verify` brings a copy of the model, and a fault may bring another rank's batch.
        if model is not self._model or _shapes(data) not in self._captures:
            return self._loss_of(model, data)
        model.module.forward = self._replay
        try:
            return model(data)
        finally:
            del model.module.forward

    def _compute_loss(self, data: Any) -> torch.Tensor:
        leaves: dict[str, torch.Tensor] = {f"module.{name}": leaf for name, leaf in self._leaves.items()}
        with self._numerics.autocast():
            return torch.func.functional_call(self._scoring, leaves, (data,))

    def _warm_up(self, batches: list[Any]) -> None:
        """Compiles, tunes and loads kernels, none of which can happen in a capture."""
        with _on(self._stream), torch.autograd.set_multithreading_enabled(False):
            for data in batches:
                torch.autograd.grad(self._compute_loss(data), list(self._leaves.values()), allow_unused=True)

    def _capture(self, batches: list[Any], places: dict[str, torch.Tensor]) -> None:
        with _on(self._stream):
            self._captures, self._last = {}, None
            torch.cuda.empty_cache()
            pool = torch.cuda.graph_pool_handle()
            for data in batches:
                captured = capture(partial(self._compute_loss, data), self._leaves, pool, places)
                for graph in (captured.forward, *(piece.graph for piece in captured.backward)):
                    graph.replay()  # the first launch uploads it
                self._captures[_shapes(data)] = data, captured

    def _find_places(self, model: Wrapper, data: Any) -> dict[str, torch.Tensor]:
        """A collective. A graph writes to fixed addresses, so DDP must settle its buckets first, in a few passes."""
        self._capture([data], {})
        self._ctx.wait_for_all()
        for _ in range(_PASSES_TO_SETTLE):
            self(model, data).backward()
            places = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
            model.zero_grad()
        return places

    def _replay(self, data: Any) -> torch.Tensor:
        inputs, captured = self._captures[_shapes(data)]
        self._rescue_gradients()
        for target, source in zip(tensors_in(inputs), tensors_in(data), strict=True):
            target.copy_(source)
        captured.forward.replay()
        self._last, loss = captured, captured.loss.clone()
        for piece in reversed(captured.backward):
            loss = _ReplayPiece.apply(loss, captured, piece, *(self._parameters[name] for name in piece.gradients))
        return loss

    def _rescue_gradients(self) -> None:
        """Autograd adopts a first gradient without copying it. One that is to be added to must leave the pool."""
        last, self._last = self._last, None
        for piece in last.backward if last else ():
            for name, gradient in piece.gradients.items():
                parameter = self._parameters[name]
                if parameter.grad is not None and parameter.grad.data_ptr() == gradient.data_ptr():
                    parameter.grad = gradient.clone()


class _ReplayPiece(torch.autograd.Function):
    """Passes the loss on. Autograd serves a parameter as soon as its gradient is there, so before the next piece."""

    @staticmethod
    def forward(node: Any, loss: torch.Tensor, captured: Capture, piece: Piece, *_: torch.Tensor) -> torch.Tensor:
        node.captured, node.piece = captured, piece
        return loss.detach()

    @staticmethod
    def backward(node: Any, loss_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        captured, current = node.captured, torch.cuda.current_stream()
        if node.piece is captured.backward[0]:
            captured.loss_gradient.copy_(loss_gradient)
            captured.stream.wait_stream(current)
        with torch.cuda.stream(captured.stream):  # so that it need not wait for DDP's copies of the last piece
            node.piece.graph.replay()
        current.wait_stream(captured.stream)
        return loss_gradient, None, None, *(gradient.detach() for gradient in node.piece.gradients.values())


class _Scoring(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, loss_of: LossOf) -> None:
        super().__init__()
        self.module, self._loss_of = module, loss_of

    def forward(self, data: Any) -> torch.Tensor:
        return self._loss_of(self.module, data)


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        yield
    torch.cuda.synchronize()


@contextmanager
def _leaving_no_trace(module: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Dropout and running statistics go on from where they were, however many shapes this job has."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.random.fork_rng([device]):
        yield
    for buffer, before in buffers:
        buffer.copy_(before)


def _shapes(data: Any) -> _Shapes:
    return tuple(tensor.shape for tensor in tensors_in(data))


def _elements(data: Any) -> list[int]:
    return [shape.numel() for shape in _shapes(data)]
