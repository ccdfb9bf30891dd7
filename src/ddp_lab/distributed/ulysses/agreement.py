"""How a group decides as one: what happens on one rank becomes a ballot, and all ranks read all ballots.

Whatever is decided from the ballots alone is decided alike everywhere. This module knows nothing of what
is being decided, and touches no GPU: a vote is safe while a stream is busy or being captured.
"""

import pickle
import socket
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.distributed.ulysses.host_group import HostGroup
from ddp_lab.distributed.ulysses.mesh import MAX_MESSAGE_BYTES, Mesh

T = TypeVar("T")
_MAX_ERROR_BYTES = 400


class Vetoed(Exception):
    """Something failed on at least one rank. Every rank raises this, with the same text."""


class OutOfStep(RuntimeError):
    """The ranks voted on different things. Every rank raises this, with the same text."""


class Agreement:
    """Constructing it and every vote are collective. A vote raises PeerLost if a rank is gone.

    Ranks of one host vote over a mesh of sockets, and others through gloo.
    """

    def __init__(self, group: dist.ProcessGroup, timeout_s: float) -> None:
        self.rank, self.size, self._timeout_s = group.rank(), group.size(), timeout_s
        self._channel: HostGroup | Mesh = HostGroup(group, timeout_s)
        self.why_not_local: str | None = None
        """None if the ranks share a host, and so can share files."""
        hosts = self.attempt("naming the hosts", socket.gethostname)
        if len(set(hosts)) > 1:
            self.why_not_local = f"the ranks are on {len(set(hosts))} hosts"
            return
        try:
            self._channel = self.new_mesh("connecting the ranks")
        except Vetoed as veto:  # as between containers that share a name but no network
            self.why_not_local = str(veto)

    def attempt(self, topic: str, action: Callable[[], T]) -> list[T]:
        """Run `action` and return every rank's result, which must be small. If it raised on any, all raise Vetoed.

        The action must be local: a collective in it would wait for a rank that has already failed.
        """
        return vote(self._channel, topic, action)

    def swap_files(self, descriptor: int) -> dict[int, int | None]:
        """Give the peers an open file, and get theirs. Only for ranks of one host."""
        assert isinstance(self._channel, Mesh), self.why_not_local
        return self._channel.swap_files(descriptor)

    def new_mesh(self, topic: str) -> Mesh:
        """A channel of its own for the caller, on all ranks, or Vetoed on all."""
        made: list[Mesh] = []

        def listen() -> str:
            made.append(Mesh(self.rank, self.size, self._timeout_s))
            return made[0].address

        try:
            addresses = self.attempt(topic, listen)
            self.attempt(topic, lambda: made[0].dial(addresses))
            self.attempt(topic, made[0].answer)
        except BaseException:
            for mesh in made:
                mesh.close()
            raise
        return made[0]

    def close(self) -> None:
        """Local, so it is safe on the way out of an error."""
        self._channel.close()


def vote(channel: HostGroup | Mesh, topic: str, action: Callable[[], T]) -> list[T]:
    """`Agreement.attempt`, on any channel."""
    ballots = [pickle.loads(ballot) for ballot in channel.all_gather(_cast(topic, action))]
    topics, errors, results = zip(*ballots, strict=True)
    if len(set(topics)) > 1:
        raise OutOfStep(f"The ranks are out of step: {by_rank(dict(enumerate(topics)))}.")
    if any(errors):
        raise Vetoed(f"{topic} failed: {by_rank(dict(enumerate(errors)))}")
    return list(results)


def by_rank(sayings: Mapping[int, str | None]) -> str:
    """`this on rank 0; that on ranks 1-3`, without the ranks that say nothing."""
    ranks = defaultdict(list)
    for rank, saying in sayings.items():
        if saying:
            ranks[saying].append(rank)
    return "; ".join(f"{saying} on {ranks_phrase(ranks[saying])}" for saying in ranks)


def describe(error: Exception) -> str:
    """Short enough for a ballot."""
    text = str(error).encode(errors="replace")[:_MAX_ERROR_BYTES].decode(errors="ignore")
    return f"{type(error).__name__}({text})"


def _cast(topic: str, action: Callable[[], Any]) -> bytes:
    """This rank's ballot. There always is one, since a rank that raised instead would leave the others waiting."""
    try:
        ballot = pickle.dumps((topic, None, action()))
        if len(ballot) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a ballot of {len(ballot)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        return ballot
    except Exception as error:
        return pickle.dumps((topic, describe(error), None))
