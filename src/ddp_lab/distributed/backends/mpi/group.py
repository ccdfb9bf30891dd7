"""A torch ProcessGroup over mpi4py. Its methods have the names and arguments that torch calls them with."""

# The base class's stubs also have overloads for convenience, which torch itself never calls.
# mypy: disable-error-code="override, assignment"

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

from ddp_lab.distributed.backends.mpi.communicator import Communicator
from ddp_lab.distributed.backends.mpi.reductions import reduction_of
from ddp_lab.distributed.backends.mpi.staging import Staging
from ddp_lab.distributed.backends.mpi.watchdog import Watchdog
from ddp_lab.distributed.backends.mpi.work import Transfer
from ddp_lab.distributed.backends.mpi.work_queue import WorkQueue
from ddp_lab.distributed.torch_private import reduction_name

NAME = "mpi4py"  # torch keeps "mpi" for its own
Tensors = Sequence[Tensor]
Outcome = dist.Work | None  # None from a blocking call, as with NCCL
_DEFAULTS = SimpleNamespace(reduceOp=dist.AllreduceOptions().reduceOp, rootRank=0, asyncOp=True)


class MpiGroup(dist.ProcessGroup):
    supports_coalescing = supports_splitting = False

    def __init__(
        self,
        comm: MPI.Intracomm,
        store: dist.Store,
        timeout_s: float,
        staging: Staging,
        max_count: int,
        shared_memory: bool,
    ) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self._rank, self._size, self._store, self._name, self._description = comm.rank, comm.size, store, "", ""
        self._watchdog = Watchdog(timeout_s)
        self._comm = Communicator(comm, staging, max_count, shared_memory)
        self._work_queue = WorkQueue(self._watchdog)
        # For sends and receives, so that users' tags cannot meet a collective's messages.
        self._p2p = Communicator(comm.Dup(), staging, max_count)

    def allreduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        (tensor,) = tensors
        reduction = reduction_of(reduction_name(opts.reduceOp), tensor.dtype)
        return self._run("all_reduce", partial(self._comm.all_reduce, tensor, reduction), tensors, (), opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        calls = [(tensor, reduction_of(reduction_name(opts.reduceOp), tensor.dtype)) for tensor in tensors]
        return self._run("all_reduce", lambda: _each(self._comm.all_reduce, calls), tensors, (), opts)

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        (tensor,), root = tensors, opts.rootRank
        reduction = reduction_of(reduction_name(opts.reduceOp), tensor.dtype)
        return self._run("reduce", lambda: self._comm.reduce(tensor, reduction, root), tensors, (), opts)

    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        (tensor,), root = tensors, opts.rootRank
        return self._run("broadcast", lambda: self._comm.broadcast(tensor, root), tensors, (), opts)

    def allgather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        (parts,), (tensor,) = outputs, tensors
        self._one_for_each_rank(parts)
        _same_size(parts[self._rank], tensor)
        return self._run("all_gather", lambda: self._comm.all_gather_list(parts, tensor), parts, tensors, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = _DEFAULTS) -> Outcome:
        return self._gather_each([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        return self._gather_each(outputs, tensors, opts)

    def reduce_scatter(self, outputs: Tensors, tensors: Sequence[Tensors], opts: Any = _DEFAULTS) -> Outcome:
        (output,), (parts,) = outputs, tensors
        self._one_for_each_rank(parts)
        _same_size(parts[self._rank], output)
        reduction = reduction_of(reduction_name(opts.reduceOp), output.dtype)
        return self._run(
            "reduce_scatter", lambda: self._comm.reduce_scatter_list(output, parts, reduction), outputs, parts, opts
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = _DEFAULTS) -> Outcome:
        return self._scatter_each([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        return self._scatter_each(outputs, tensors, opts)

    def gather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        parts, own = self._around_root(outputs, tensors, opts.rootRank)
        return self._run(
            "gather", lambda: self._comm.exchange(parts, own), outputs[0] if outputs else (), tensors, opts
        )

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = _DEFAULTS) -> Outcome:
        root, is_root = opts.rootRank, self._rank == opts.rootRank
        if is_root:
            _same_size(output, tensor, times=self._size)
        outputs = [output] if is_root else []
        return self._run("gather", lambda: self._comm.gather(output, tensor, root), outputs, [tensor], opts)

    def scatter(self, outputs: Tensors, tensors: Sequence[Tensors], opts: Any = _DEFAULTS) -> Outcome:
        parts, own = self._around_root(tensors, outputs, opts.rootRank)
        return self._run(
            "scatter", lambda: self._comm.exchange(own, parts), outputs, tensors[0] if tensors else (), opts
        )

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = _DEFAULTS) -> Outcome:
        self._one_for_each_rank(outputs)
        self._one_for_each_rank(tensors)
        return self._run("all_to_all", lambda: self._comm.exchange(outputs, tensors), outputs, tensors, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], splits: list[int], opts: Any = _DEFAULTS
    ) -> Outcome:
        incoming, outgoing = self._split(output, output_splits), self._split(tensor, splits)
        if output_splits or splits:
            return self._run("all_to_all", lambda: self._comm.exchange(incoming, outgoing), [output], [tensor], opts)
        _same_size(output, tensor)
        return self._run("all_to_all", lambda: self._comm.all_to_all(output, tensor), [output], [tensor], opts)

    def barrier(self, opts: Any = _DEFAULTS) -> Outcome:
        return self._run("barrier", self._comm.comm.Barrier, (), (), opts)

    # Sends and receives bypass the queue, where two ranks that both send first would wait for each other.

    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        (tensor,), post = tensors, self._p2p
        _require_dense(tensors)
        staged = post.staging.read(tensor)
        requests = [post.comm.Isend(message, peer, tag) for message in post.messages(staged)]
        return Transfer("send", (), requests, self._watchdog, lambda _source: staged)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        return self._receive(tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._receive(tensors, MPI.ANY_SOURCE, tag)

    # The same under other names, some of which torch used before 2.13.
    alltoall_base = all_to_all_single
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced

    def shutdown(self) -> None:
        self._work_queue.close()
        self._watchdog.guard("shutdown", self._comm.close)
        self._p2p.close()
        self._watchdog.stop()

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> "MpiGroup":
        """torch asks a group for each device's backend to learn what it supports, as in batch_isend_irecv."""
        return self

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _run(self, name: str, act: Callable[[], object], outputs: Tensors, inputs: Tensors, opts: Any) -> Outcome:
        tensors = (*outputs, *inputs)
        _require_dense(tensors)
        if opts.asyncOp:
            return self._work_queue.submit(name, act, outputs, next((t.device for t in tensors if t.is_cuda), None))
        self._work_queue.run(name, act)
        return None

    def _gather_each(self, outputs: Tensors, tensors: Tensors, opts: Any) -> Outcome:
        pairs = list(zip(outputs, tensors, strict=True))
        for output, tensor in pairs:
            _same_size(output, tensor, times=self._size)
        return self._run("all_gather", lambda: _each(self._comm.all_gather, pairs), outputs, tensors, opts)

    def _scatter_each(self, outputs: Tensors, tensors: Tensors, opts: Any) -> Outcome:
        calls = [
            (out, t, reduction_of(reduction_name(opts.reduceOp), t.dtype))
            for out, t in zip(outputs, tensors, strict=True)
        ]
        for output, tensor, _ in calls:
            _same_size(tensor, output, times=self._size)
        return self._run("reduce_scatter", lambda: _each(self._comm.reduce_scatter, calls), outputs, tensors, opts)

    def _receive(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        (tensor,), post = tensors, self._p2p
        _require_dense(tensors)
        if tensor.is_cuda:  # any thread may conclude, on any stream
            torch.cuda.current_stream(tensor.device).synchronize()
        room = post.staging.room(tensor)
        messages = post.messages(room)
        at_once = 1 if peer == MPI.ANY_SOURCE else len(messages)  # the rest must come from the same rank

        def conclude(source: int) -> None:
            for message in messages[at_once:]:
                post.comm.Recv(message, source, tag)
            post.staging.write(tensor, room)

        requests = [post.comm.Irecv(message, peer, tag) for message in messages[:at_once]]
        return Transfer("recv", tensors, requests, self._watchdog, conclude)

    def _around_root(
        self, lists: Sequence[Tensors], tensors: Tensors, root: int
    ) -> tuple[Sequence[Tensor | None], Sequence[Tensor | None]]:
        """By peer: the root's tensor for each rank, and this rank's tensor for the root."""
        own = [tensors[0] if peer == root else None for peer in range(self._size)]
        if self._rank != root:
            return [None] * self._size, own
        self._one_for_each_rank(lists[0])
        return lists[0], own

    def _split(self, tensor: Tensor, splits: list[int]) -> Tensors:
        if not splits and len(tensor) % self._size:
            raise ValueError(f"{len(tensor)} rows cannot be shared equally by {self._size} ranks")
        parts = tensor.split(splits) if splits else tensor.tensor_split(self._size)
        self._one_for_each_rank(parts)
        return parts

    def _one_for_each_rank(self, parts: Tensors) -> None:
        if len(parts) != self._size:
            raise ValueError(f"expected a tensor for each of {self._size} ranks, and got {len(parts)}")


def _each(act: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    for arguments in calls:
        act(*arguments)


def _same_size(whole: Tensor, part: Tensor, times: int = 1) -> None:
    if whole.dtype != part.dtype or whole.numel() != part.numel() * times:
        raise ValueError(
            f"expected {part.numel() * times} elements of {part.dtype}, and got {whole.numel()} of {whole.dtype}"
        )


def _require_dense(tensors: Tensors) -> None:
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            raise ValueError("backend=mpi cannot send a sparse tensor. Make it dense, or use backend=gloo.")
