"""Small messages between the hosts of a process group, with no GPU involved."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.distributed.ulysses.mesh import MAX_MESSAGE_BYTES, PeerLost


class HostGroup:
    """The group itself if it carries CPU tensors, and else a gloo twin of it."""

    def __init__(self, group: dist.ProcessGroup, timeout_s: float) -> None:
        self._size = group.size()
        carries_cpu = "cpu:" in dist.get_backend_config(group)
        self._group: Any = group if carries_cpu else _gloo_twin(group, timeout_s)

    def all_gather(self, message: bytes) -> list[bytes]:
        """Every rank's message, in the order of the ranks, padded with zeros."""
        mine = torch.frombuffer(bytearray(message.ljust(MAX_MESSAGE_BYTES, b"\0")), dtype=torch.uint8)
        everyones = [torch.empty_like(mine, device="cpu") for _ in range(self._size)]
        try:
            self._group.allgather([everyones], [mine]).wait()
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        return [row.numpy().tobytes() for row in everyones]

    def close(self) -> None:
        self._group = None  # a twin's threads and sockets end with it


def _gloo_twin(group: dist.ProcessGroup, timeout_s: float) -> "dist.ProcessGroupGloo":
    # Not new_group: that needs the ranks outside the group too, or all members to have made equally many groups.
    store = group.get_group_store()
    count = store.add(f"ddp_lab/twins_of_rank/{group.rank()}", 1)
    store = dist.PrefixStore(f"ddp_lab/twin/{count}", store)
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timedelta(seconds=timeout_s))
