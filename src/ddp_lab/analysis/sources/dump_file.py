"""One dump of PyTorch's flight recorder, pickled or JSON, reduced to the calls that it lists."""

import io
import json
import marshal
import pickle
import re
from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

from ddp_lab.core import frames
from ddp_lab.core.errors import InvalidInput

_MARKS = re.compile(rb"pg_config|pg_status|comm_lib_version|nccl_comm_state|profiling_name|collective_seq_id")
_OPENING = re.compile(rb'\x80[\x02-\x05]|(\xef\xbb\xbf)?\s*\{\s*"')
_MESSAGE = re.compile(r"send (\d{1,6})->(\d{1,6})|recv (\d{1,6})<-(\d{1,6}|\S*)")
_POSITION = itemgetter("process_group", "collective_seq_id", "p2p_seq_id")
_KIND = itemgetter("process_group", "profiling_name", "input_sizes", "output_sizes", "input_dtypes", "output_dtypes")
_MOST_SHAPES, _MOST_CHARACTERS = 8, 300
# Each backend spells an operator its own way. These are the journal's names.
_OPS = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "all_reduce_barrier": "barrier",
    "allgather": "all_gather",
    "_all_gather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "all_to_all_single": "all_to_all",
    "all_to_all_v_single": "all_to_all",
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}


class State(IntEnum):
    QUEUED = 0
    STARTED = 1  # on the GPU; only told under TORCH_NCCL_ENABLE_TIMING
    COMPLETED = 2
    RETIRED = 3  # the recorder let go of it, and cannot say whether it succeeded


_STATES = {"started": State.STARTED, "completed": State.COMPLETED}


class Call(NamedTuple):
    group: str
    channel: str  # "/SOURCE>DESTINATION" for a send or a receive
    op: str
    shape: str
    dtype: str
    role: str
    where: str | None


@dataclass
class Dump:
    """The entries are columns, oldest first, since a large job has millions."""

    groups: dict[str, str]  # each one's ranks, as in "[0, 1]"
    calls: list[Call] = field(default_factory=list)  # the distinct ones
    call: "array[int]" = field(default_factory=lambda: array("I"))
    seq: "array[int]" = field(default_factory=lambda: array("q"))  # of the group's collectives; messages have none
    time: "array[float]" = field(default_factory=lambda: array("d"))
    state: bytearray = field(default_factory=bytearray)
    is_whole: bool = False  # it lists all that the rank ever issued
    on_gpu: bool = True
    omits_messages: bool = False  # the rank also sent or received, which older gloo does not record
    active_until: float = 0.0
    timeout_s: float = 0.0


def is_dump(head: bytes) -> bool:
    return bool(_OPENING.match(head) and _MARKS.search(head))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        """A pickle can only call what it has looked up here."""
        raise InvalidInput(f"it would load the Python object {f'{module}.{name}'[:80]!a}, which no dump does")


def parse_dump(data: bytes) -> Dump:
    """Raises whatever malformed data leads to, and may take any time or memory: see sandbox.py."""
    stream = io.BufferedReader(io.BytesIO(data))  # without peek(), the unpickler reads an opcode at a time
    content = _PlainUnpickler(stream).load() if data.startswith(b"\x80") else json.loads(data)
    entries = content.get("entries", [])
    if not entries and "pg_config" not in content:
        raise InvalidInput("it has neither entries nor groups")
    dump = Dump({_text(name): str(group["ranks"]) for name, group in content.get("pg_config", {}).items()})
    if not entries:
        return dump
    last = entries[-1]
    dump.is_whole = last["record_id"] == len(entries) - 1 and _first_seq(entries[0]) <= 1
    dump.on_gpu = not last["profiling_name"].startswith("gloo")
    dump.timeout_s = int(last.get("timeout_ms", 0)) / 1e3
    completions = (entry.get("time_discovered_completed_ns") or 0 for entry in entries[-64:])
    dump.active_until = max(int(last["time_created_ns"]), *completions) / 1e9
    dump.omits_messages = not dump.on_gpu and any(
        entry["op_id"] > entry["collective_seq_id"] + entry["p2p_seq_id"] for entry in entries[-64:]
    )
    if dump.on_gpu and all(entry["state"] != "completed" for entry in entries):
        _close_batches(entries, content.get("pg_status", {}))
    _fill(dump, _of_current_groups(entries))
    return dump


def _first_seq(entry: dict[str, Any]) -> int:
    """Above 1 after the recorder was reset, which restarts only the records' own numbers."""
    return int(max(entry["collective_seq_id"], entry["p2p_seq_id"]))


def _close_batches(entries: list[dict[str, Any]], statuses: dict[str, Any]) -> None:
    """A dump of only what is open keeps the calls of a completed batch, and omits the entry that closed it."""
    for (_, collectives, messages), calls in groupby(entries, _POSITION):
        *earlier, last = calls
        status = statuses.get(str(last["pg_id"]), {})
        # It is the number of a collective or of a message, whichever ended last.
        completed = int(status.get("last_completed_collective", -1))
        is_behind = collectives < completed >= messages or completed == int(status.get("last_enqueued_collective", 0))
        if not last["profiling_name"].endswith("coalesced") and (earlier or (last.get("is_p2p") and is_behind)):
            for entry in (*earlier, last):
                entry["state"] = "completed"


def _of_current_groups(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """After destroy_process_group, a group's name is used again and its count starts anew."""
    current = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
    return [entry for entry in entries if current[entry["process_group"][0]] == entry["pg_id"]]


def _fill(dump: Dump, entries: list[dict[str, Any]]) -> None:
    numbers: dict[tuple[Any, ...], int] = {}
    batch, batch_start, states = None, 0, dump.state
    for entry in entries:
        state = _STATES.get(entry["state"]) or (State.RETIRED if entry["retired"] else State.QUEUED)
        # NCCL gives the calls of a batch one number, and follows only the entry that closes the batch.
        if (own := _POSITION(entry)) != batch:
            batch, batch_start = own, len(states)
        elif not _MESSAGE.search(entry["profiling_name"]):
            states[batch_start:] = bytes([state]) * (len(states) - batch_start)
            continue
        # marshal is the quickest way to a key for nested lists. A pickle holds each distinct frame once.
        key = (marshal.dumps(_KIND(entry), 2), *map(id, entry.get("frames", ())))
        if (number := numbers.get(key)) is None:
            number = numbers[key] = len(dump.calls)
            dump.calls.append(_call_of(entry))
        dump.call.append(number)
        dump.seq.append(own[1])
        dump.time.append(entry["time_created_ns"] / 1e9)
        states.append(state)


def _call_of(entry: dict[str, Any]) -> Call:
    name, channel = _text(entry["profiling_name"]).rpartition(":")[2], ""
    if message := _MESSAGE.fullmatch(name):
        source, destination = (message[1], message[2]) if message[1] else (message[4], message[3])
        name, channel = name[:4], f"/{source if source.isdecimal() else '*'}>{destination}"
    elif entry.get("is_p2p"):  # its peer is not named, so it must not count as a collective
        channel = "/?"
    op = _OPS.get(name, name)
    stack = [(_text(frame["filename"]), int(frame["line"]), frame["name"]) for frame in entry.get("frames", ())]
    shapes = _agreed_shapes(op, entry["input_sizes"], entry["output_sizes"])[:_MOST_SHAPES]
    dtypes = entry["input_dtypes"] or entry["output_dtypes"] if shapes or op == "all_to_all" else None
    return Call(
        _text(entry["process_group"][0]).replace("/", "_"),
        channel,
        op,
        ",".join("x".join(f"{size:d}" for size in shape[:16]) or "1" for shape in shapes),
        _DTYPES.get(dtypes[0], _text(dtypes[0]).lower()) if dtypes else "",
        _role(op, stack, entry.get("thread_name", "")),
        frames.nearest_line((file, line) for file, line, _ in stack),
    )


def _agreed_shapes(op: str, inputs: list[list[int]], outputs: list[list[int]]) -> list[list[int]]:
    """Those that are the same on all ranks of a healthy job. Of any other operator, none is known to be."""
    if op.startswith("all_gather"):
        return inputs if all(shape == outputs[0] for shape in outputs) else outputs
    if op.startswith("reduce_scatter"):
        return outputs if all(shape == inputs[0] for shape in inputs) else inputs
    if op in ("all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "send", "recv"):
        return inputs or outputs
    return []


def _role(op: str, stack: frames.Stack, thread: str) -> str:
    """DDP reduces from C++: on a GPU's autograd thread, or right below the backward pass."""
    is_in_backward = stack[0][2] == "_engine_run_backward" if stack else thread.startswith("pt_autograd")
    if op == "all_reduce" and is_in_backward:
        return "gradient"
    return "ddp" if stack and stack[0][0].endswith("torch/nn/parallel/distributed.py") else ""


def _text(value: str) -> str:
    return "" + value[:_MOST_CHARACTERS]  # raises TypeError of anything else
