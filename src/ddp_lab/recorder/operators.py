"""torch's operators for collectives, and how to read their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.distributed import torch_private

# An operator's everyday name, and which argument has the tensors that all ranks must agree on.
OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce_coalesced", 0),
    "allgather_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather_coalesced", 1),
    "_allgather_base_": ("all_gather_into_tensor", 1),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 0),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all_single", 1),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather_into_tensor", 1),
    "scatter_": ("scatter", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("monitored_barrier", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}


class Signature:
    """Where one operator keeps what the journal needs, among its arguments."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self.tensors: int | None
        self.op, self.tensors = OPERATORS.get(name, (f"c10d.{name}", None))
        known = arguments if name in OPERATORS else ()  # of any other operator, nothing is assumed
        position = {argument: index for index, argument in enumerate(known)}.get
        self.group = arguments.index("process_group")
        self.reduction, self.root, self.tag = position("reduce_op"), position("root_rank"), position("tag")
        self.peer, self.async_op = position("dst", position("src")), position("async_op")
        self.splits = position("input_split_sizes")

    def group_in(self, arguments: Sequence[Any]) -> dist.ProcessGroup:
        group = arguments[self.group]  # an operator's is boxed, a Python group's method has the group itself
        return torch_private.unbox_group(group) if type(group) is torch.ScriptObject else group

    def particulars(self, arguments: Sequence[Any]) -> tuple[str, str, bool]:
        """The operation's name; its reduction, root or tag; and whether its caller need not wait."""
        op, words = self.op, "" if self.reduction is None else torch_private.reduction_name(arguments[self.reduction])
        if self.root is not None:
            words = f"{words} root {arguments[self.root]}".lstrip()
        elif self.tag is not None:
            words = f"tag {arguments[self.tag]}"
        elif self.splits is not None and (arguments[self.splits] or arguments[self.splits - 1]):
            op += "_uneven"
        return op, words, self.is_async(arguments)

    def is_async(self, arguments: Sequence[Any]) -> bool:
        # The dispatcher leaves out trailing arguments that have their default, which here is True.
        if self.async_op is None or len(arguments) <= self.async_op:
            return self.op != "monitored_barrier"
        return arguments[self.async_op]

    def tensors_in(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        tensors = [] if self.tensors is None else arguments[self.tensors]
        if not isinstance(tensors, list):
            return [tensors]
        return tensors[0] if tensors and isinstance(tensors[0], list) else tensors

    def contribution_in(self, arguments: Sequence[Any]) -> torch.Tensor:
        """What this rank gives to a reduction, or the first part of that."""
        given = arguments[1 if self.op.startswith("reduce_scatter") else 0]
        while isinstance(given, list):
            given = given[0]
        return given
