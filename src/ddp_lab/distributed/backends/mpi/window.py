"""An all-reduce through shared memory, for a few ranks on one host.

MPI's own sends messages there too, and has the kernel pin each page that it copies. Plain copies of pieces that
stay in the cache take less time.
"""

import functools
import os
from itertools import pairwise

import torch.distributed as dist
from mpi4py import MPI

LEAST_BYTES = 2**17  # a smaller tensor has too few pages to gain anything
PIECE_BYTES = 2**20
_MOST_RANKS = 8  # with more, the calls for each peer would outweigh its share of a piece
_LINE_BYTES = 64  # shares begin at a cache line, and so at an element
_ROW_BYTES = PIECE_BYTES + 4096  # a piece, and a page for the size of its tensor
_ROOM_BYTES = PIECE_BYTES + 2**22  # for each rank: its row, and what Open MPI's own messages may yet take


class Window:
    """Each rank puts a piece into its row, where each peer replaces one share of it with that share's result."""

    def __init__(self, comm: MPI.Intracomm, window: MPI.Win) -> None:
        self._window, self._rank = window, comm.rank
        self._comm = comm.Dup()  # else a rank that calls the group's barrier instead would pair up with these
        self._rows = [window.Shared_query(rank)[0] for rank in range(comm.size)]
        self._sizes = [memoryview(row)[PIECE_BYTES : PIECE_BYTES + 8].cast("Q") for row in self._rows]  # type: ignore[arg-type]
        self._own_row = self._rows.pop(comm.rank)
        window.Lock_all(MPI.MODE_NOCHECK)
        self._own_row[:] = 0  # takes the pages now: touching one after /dev/shm has filled up would be a SIGBUS

    def all_reduce(self, memory: MPI.buffer, datatype: MPI.Datatype, op: MPI.Op, whole_bytes: int = 0) -> None:
        """`whole_bytes` is the size of the tensor, where `memory` is only a part of it."""
        own_row, rows, nbytes = self._own_row, self._rows, whole_bytes or len(memory)
        self._sizes[self._rank][0] = nbytes
        for start in range(0, len(memory), PIECE_BYTES):
            piece = memory[start : start + PIECE_BYTES]
            mine, others = _shares(len(piece), self._rank, len(rows) + 1)
            for theirs in others:
                own_row[theirs] = piece[theirs]
            self._meet()
            for size in self._sizes:
                if size[0] != nbytes:
                    self._refuse()
            total = piece[mine]
            for row in rows:
                op.Reduce_local((row[mine], datatype), (total, datatype))
            for row in rows:
                row[mine] = total
            self._meet()
            for theirs in others:
                piece[theirs] = own_row[theirs]

    def close(self) -> None:
        """A collective."""
        self._window.Unlock_all()
        self._window.Free()
        self._comm.free()

    def _refuse(self) -> None:
        sizes = [size[0] for size in self._sizes]
        self._meet()  # all have seen them, before any rank's next call changes one
        raise dist.DistBackendError(f"MPI's all_reduce failed: the ranks' tensors differ in size, with {sizes} bytes")

    def _meet(self) -> None:
        self._window.Sync()
        self._comm.Barrier()
        self._window.Sync()


def open_window(comm: MPI.Intracomm) -> Window | None:
    """A collective. None on all ranks, unless all can share memory."""
    if not 1 < comm.size <= _MOST_RANKS:
        return None
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    # Without room, Open MPI fails on one rank and leaves the others waiting.
    is_possible = host.size == comm.size and _free_bytes() >= comm.size * _ROOM_BYTES
    host.free()
    if not comm.allreduce(is_possible, MPI.LAND):
        return None
    try:
        window = MPI.Win.Allocate_shared(_ROW_BYTES, comm=comm)
    except MPI.Exception:  # the library's settings may rule it out
        window = None
    return Window(comm, window) if comm.allreduce(window is not None, MPI.LAND) and window else None


def _free_bytes() -> int:
    try:
        room = os.statvfs("/dev/shm")
    except OSError:
        return 0
    return room.f_bavail * room.f_frsize


@functools.lru_cache(maxsize=256)
def _shares(nbytes: int, rank: int, ranks: int) -> tuple[slice, list[slice]]:
    """Of a piece: the bytes that this rank reduces, and those that its peers do."""
    starts = [nbytes * each // ranks // _LINE_BYTES * _LINE_BYTES for each in range(ranks)]
    shares = [slice(start, end) for start, end in pairwise([*starts, nbytes])]
    return shares.pop(rank), shares
