"""A ProcessGroup written in Python never reaches torch's operators. Its methods' calls are put into their form."""

from collections.abc import Iterator, Mapping, Sequence
from inspect import isfunction
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from ddp_lab.recorder.operators import Signature

_OPTIONS = {"reduce_op": "reduceOp", "root_rank": "rootRank", "async_op": "asyncOp"}
_DEFAULTS = SimpleNamespace(reduceOp=dist.AllreduceOptions().reduceOp, rootRank=0, asyncOp=True)
_REDUCING, _ROOTED, _PLAIN = ("reduce_op", "async_op"), ("root_rank", "async_op"), ("async_op",)
_ONE, _TWO = ("tensors",), ("outputs", "inputs")
# The methods, their operator, their arguments, and what the operator takes from their options.
_METHODS = [
    ("allreduce", "allreduce_", _ONE, _REDUCING),
    ("allreduce_coalesced", "allreduce_coalesced_", _ONE, _REDUCING),
    ("reduce", "reduce_", _ONE, ("root_rank", *_REDUCING)),
    ("broadcast", "broadcast_", _ONE, _ROOTED),
    ("allgather", "allgather_", _TWO, _PLAIN),
    ("all_gather_single _allgather_base", "_allgather_base_", _TWO, _PLAIN),
    ("all_gather_single_coalesced allgather_into_tensor_coalesced", "allgather_into_tensor_coalesced_", _TWO, _PLAIN),
    ("reduce_scatter", "reduce_scatter_", _TWO, _REDUCING),
    ("reduce_scatter_single _reduce_scatter_base", "_reduce_scatter_base_", _TWO, _REDUCING),
    (
        "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
        "reduce_scatter_tensor_coalesced_",
        _TWO,
        _REDUCING,
    ),
    ("gather", "gather_", _TWO, _ROOTED),
    ("gather_single", "gather_into_tensor_", _TWO, _ROOTED),
    ("scatter", "scatter_", _TWO, _ROOTED),
    ("alltoall", "alltoall_", _TWO, _PLAIN),
    ("all_to_all_single alltoall_base", "alltoall_base_", (*_TWO, "output_split_sizes", "input_split_sizes"), _PLAIN),
    ("barrier", "barrier", (), _PLAIN),
    ("send", "send", (*_ONE, "dst", "tag"), ()),
    ("recv", "recv_", (*_ONE, "src", "tag"), ()),
    ("recv_anysource", "recv_any_source_", (*_ONE, "tag"), ()),
]


class Method:
    def __init__(self, name: str, operator: str, arguments: Sequence[str], options: Sequence[str]) -> None:
        self.name, self._count, self._options = name, len(arguments), [_OPTIONS[option] for option in options]
        self.signature = Signature(operator, [*(arguments or _ONE), "process_group", *options])

    def as_operator(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """`args` begin with the group."""
        count = self._count
        opts = args[count + 1] if len(args) > count + 1 else kwargs.get("opts")
        return [*(args[1 : count + 1] or [[]]), args[0], *map(getattr, repeat(opts or _DEFAULTS), self._options)]


def methods_of(group_class: type) -> Iterator[Method]:
    """The collectives that the class has in Python."""
    for names, *description in _METHODS:
        for name in names.split():
            if isfunction(getattr(group_class, name, None)):
                yield Method(name, *description)  # type: ignore[arg-type]
