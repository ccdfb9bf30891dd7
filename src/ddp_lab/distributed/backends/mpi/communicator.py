"""Blocking collectives on one communicator, for tensors of any dtype, size, layout and device.

All that is not reduced travels as bytes. Which MPI calls a collective makes depends only on what all its ranks
know, so that they make the same ones. A tensor's device is no part of that.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from ddp_lab.distributed.backends.mpi.reductions import Reduction
from ddp_lab.distributed.backends.mpi.staging import Staging
from ddp_lab.distributed.backends.mpi.window import LEAST_BYTES, PIECE_BYTES, Window, open_window

_MAX_PIECE_BYTES = 2**28  # bounds the pinned memory, and libraries' own byte counts, which overflow before ours
_SHARE_BYTES = 2**21  # of a reduction's piece, for each rank: what has arrived should still be in the cache
_ON_THE_HOST = Staging(cuda_aware=False)


class Communicator:
    def __init__(self, comm: MPI.Intracomm, staging: Staging, max_count: int, shared_memory: bool = False) -> None:
        self.comm, self.staging, self._max_count = comm, staging, max_count
        self._rank, self._size = comm.rank, comm.size
        self._piece_bytes = min(max_count, _MAX_PIECE_BYTES)
        self._reduced_bytes = min(self._piece_bytes, _SHARE_BYTES * self._size)
        self._window: Window | None = None
        self._may_open_window = shared_memory and max_count >= PIECE_BYTES

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> None:
        nbytes, datatype = tensor.nbytes, reduction.datatype
        if datatype is not None and nbytes >= LEAST_BYTES and (window := self._shared_window()):
            if tensor.is_cpu:
                self._through_window(window, tensor, reduction, nbytes)
            else:  # cut where the window cuts anyway, so a peer with a CPU's tensor cannot tell
                self._in_pieces(tensor, _MAX_PIECE_BYTES, lambda p: self._through_window(window, p, reduction, nbytes))
            return
        if nbytes > self._reduced_bytes:
            self._in_pieces(tensor, self._reduced_bytes, lambda piece: self.all_reduce(piece, reduction))
            return
        if datatype is None:
            self._combine(staged := self.staging.read(tensor), reduction)
        else:
            staged = self.staging.read(tensor)
            self.comm.Allreduce(MPI.IN_PLACE, self._message(staged, datatype), reduction.op)
            reduction.finish(staged, self._size)
        self.staging.write(tensor, staged)

    def reduce(self, tensor: Tensor, reduction: Reduction, root: int) -> None:
        if reduction.datatype is None:
            self.all_reduce(tensor if self._rank == root else tensor.clone(), reduction)
        elif tensor.nbytes > self._reduced_bytes:
            self._in_pieces(tensor, self._reduced_bytes, lambda piece: self.reduce(piece, reduction, root))
        elif self._rank == root:
            staged = self.staging.read(tensor)
            self.comm.Reduce(MPI.IN_PLACE, self._message(staged, reduction.datatype), reduction.op, root)
            reduction.finish(staged, self._size)
            self.staging.write(tensor, staged)
        else:
            staged = self.staging.read(tensor)
            self.comm.Reduce(self._message(staged, reduction.datatype), None, reduction.op, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if tensor.nbytes > self._piece_bytes:
            self._in_pieces(tensor, self._piece_bytes, lambda piece: self.broadcast(piece, root))
            return
        staged = self.staging.read(tensor) if self._rank == root else self.staging.room(tensor)
        self.comm.Bcast(self._message(staged), root)
        if self._rank != root:
            self.staging.write(tensor, staged)

    def all_gather(self, output: Tensor, tensor: Tensor) -> None:
        mine, whole = self.staging.read(tensor, apart_from=output), self.staging.room(output)
        if whole.nbytes <= self._max_count:
            self.comm.Allgather(self._message(mine), self._message(whole))
        else:
            self.exchange(self._rows(whole), [mine] * self._size)
        self.staging.write(output, whole)

    def all_gather_list(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        if any(output.nbytes != tensor.nbytes for output in outputs):
            self.exchange(outputs, [self.staging.read(tensor)] * self._size)
            return
        whole = self.staging.scratch(tensor, self._size)
        self.all_gather(whole, tensor)
        for output, row in zip(outputs, whole, strict=True):
            self.staging.write(output, row)

    def gather(self, output: Tensor, tensor: Tensor, root: int) -> None:
        """Only the root's `output` is used."""
        own = [tensor if peer == root else None for peer in range(self._size)]
        if self._rank != root:
            self.exchange([None] * self._size, own)
            return
        whole = self.staging.room(output)
        self.exchange(self._rows(whole), own)
        self.staging.write(output, whole)

    def reduce_scatter(self, output: Tensor, tensor: Tensor, reduction: Reduction) -> None:
        whole = self.staging.read(tensor, apart_from=output)
        if not reduction.datatype or whole.nbytes > self._max_count:
            self.reduce_scatter_list(output, self._rows(whole), reduction)
            return
        mine, datatype = self.staging.room(output), reduction.datatype
        self.comm.Reduce_scatter_block(self._message(whole, datatype), self._message(mine, datatype), reduction.op)
        reduction.finish(mine, self._size)
        self.staging.write(output, mine)

    def reduce_scatter_list(self, output: Tensor, tensors: Sequence[Tensor], reduction: Reduction) -> None:
        rows = self.staging.scratch(output, self._size)
        self.exchange(rows.unbind(), tensors)
        self.staging.write(output, reduction.combine(rows))

    def all_to_all(self, output: Tensor, tensor: Tensor) -> None:
        outgoing, incoming = self.staging.read(tensor, apart_from=output), self.staging.room(output)
        if outgoing.nbytes <= self._max_count:
            self.comm.Alltoall(self._message(outgoing), self._message(incoming))
        else:
            self.exchange(self._rows(incoming), self._rows(outgoing))
        self.staging.write(output, incoming)

    def exchange(self, outputs: Sequence[Tensor | None], tensors: Sequence[Tensor | None]) -> None:
        """Receive `outputs[r]` from rank r and send it `tensors[r]`; None means no message."""
        own = outputs[self._rank]
        rooms = {peer: self.staging.room(t) for peer, t in enumerate(outputs) if t is not None}
        loads = {peer: self.staging.read(t, apart_from=own) for peer, t in enumerate(tensors) if t is not None}
        requests = [self.comm.Irecv(piece, peer, 0) for peer, room in rooms.items() for piece in self.messages(room)]
        for peer in sorted(loads, key=lambda peer: (peer - self._rank) % self._size):  # not all to rank 0 first
            requests += [self.comm.Isend(piece, peer, 0) for piece in self.messages(loads[peer])]
        MPI.Request.Waitall(requests)
        for peer, output in enumerate(outputs):
            if output is not None:
                self.staging.write(output, rooms[peer])

    def messages(self, tensor: Tensor) -> list[Any]:
        """A staged tensor's bytes, in as many messages as it takes."""
        if tensor.nbytes <= self._piece_bytes:
            return [self._message(tensor)]
        return [self._message(piece) for piece in tensor.view(-1).split(self._piece_bytes // tensor.itemsize)]

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
        self.comm.free()

    def _shared_window(self) -> Window | None:
        """Opened for the first tensor that can use it, which many jobs never have."""
        if self._may_open_window:
            self._may_open_window, self._window = False, open_window(self.comm)
        return self._window

    def _through_window(self, window: Window, piece: Tensor, reduction: Reduction, whole_bytes: int) -> None:
        assert reduction.datatype is not None
        staged = _ON_THE_HOST.read(piece)
        memory = MPI.buffer.fromaddress(staged.data_ptr(), staged.nbytes)
        window.all_reduce(memory, reduction.datatype, reduction.op, whole_bytes)
        reduction.finish(staged, self._size)
        _ON_THE_HOST.write(piece, staged)

    def _in_pieces(self, tensor: Tensor, piece_bytes: int, act: Callable[[Tensor], None]) -> None:
        """Let `act` change the tensor in place, a piece at a time."""
        whole = tensor.detach()
        dense = whole.contiguous()
        for piece in dense.view(-1).split(piece_bytes // tensor.itemsize):
            act(piece)
        self.staging.write(whole, dense)

    def _combine(self, staged: Tensor, reduction: Reduction) -> None:
        """An all-reduce for which MPI has no type: each rank reduces its share, and all gather the shares.

        That sends as many bytes as a ring, rounds once, and gives all ranks the same bits.
        """
        shares = staged.detach().view(-1).tensor_split(self._size)
        mine, sizes = shares[self._rank], [share.nbytes for share in shares]
        layout, rows = (sizes, [0, *accumulate(sizes[:-1])]), mine.new_empty(self._size, len(mine))
        self.comm.Alltoallv([self._memory(staged), layout, MPI.BYTE], [self._memory(rows), mine.nbytes, MPI.BYTE])
        self.staging.write(mine, reduction.combine(rows))
        self.comm.Allgatherv(MPI.IN_PLACE, [self._memory(staged), layout, MPI.BYTE])

    def _rows(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.detach().view(self._size, tensor.numel() // self._size).unbind()

    def _message(self, tensor: Tensor, datatype: MPI.Datatype | None = None) -> Any:
        if (tensor.numel() if datatype else tensor.nbytes) > self._max_count:
            raise OverflowError(f"a message of {tensor.nbytes} bytes was not split")
        return [self._memory(tensor), datatype or MPI.BYTE]

    @staticmethod
    def _memory(tensor: Tensor) -> MPI.buffer:
        if tensor.is_cuda:  # MPI knows no streams
            torch.cuda.current_stream(tensor.device).synchronize()
        return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
