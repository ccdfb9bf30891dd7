"""The records of a rank's journal. On disk each is one JSON line: its class's name, then its fields.

Released journals must stay readable, so a field is never removed or moved, and a new one has a default.
Times are the host's own clock, and so are not comparable between hosts.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# Facts: few, and kept for good.


class Process(NamedTuple):
    time: float
    host: str
    pid: int
    launched: bool  # False for a rank that the user's script spawned itself


class Joining(NamedTuple):
    """init_process_group was called."""

    time: float
    world_size: int
    address: str
    where: str | None


class Joined(NamedTuple):
    time: float


class Left(NamedTuple):
    """The rank will issue no more collectives: it destroys the default group, or its program has ended."""

    time: float
    step: int
    where: str | None


class Crash(NamedTuple):
    time: float
    step: int | None
    error: str  # "ValueError: ..."
    traceback: str
    where: str | None
    fatal: bool = True  # False: it was in flight when the rank left the group, and may yet be caught


class Group(NamedTuple):
    name: str
    ranks: list[int] | None  # None: the whole world


class NewGroup(NamedTuple):
    """A script called new_group, which all ranks must."""

    time: float
    where: str | None


class GroupMade(NamedTuple):
    """That call returned."""

    time: float


class Layout(NamedTuple):
    """Names the checksums of a Digest."""

    id: int
    names: list[str]
    loose: list[str]  # those whose gradients nothing reduces: neither a framework nor the script itself
    wrapped: bool  # a framework says that they are replicas; False: they are an optimizer's, outside any such model
    framework: str = "ddp"
    presumed: Sequence[str] = ()  # those that only seem to be replicas, and may be shards that were made by hand


class Callers(NamedTuple):
    """A stack from which collectives are issued, without torch's own frames."""

    id: int
    frames: list[str]  # "file:line in function", innermost last


class Averaging(NamedTuple):
    """The script all-reduces its weights themselves, so its replicas are meant to drift in between."""

    step: int


class Screening(NamedTuple):
    """The rank has had a value to search for NaN."""

    source: str  # as a NonFinite's


class Race(NamedTuple):
    """A thread issued a collective while another was inside a blocking one of that group, so nothing ordered them."""

    step: int
    group: str
    seq: int  # of the second


# Events: many, and the oldest are dropped.


class Issue(NamedTuple):
    """Written before a collective is issued.

    A send and its receive are a collective of two, on the channel `GROUP/SOURCE>DESTINATION`, to which a tag adds
    `:NUMBER`. An operator that the recorder does not know has the channel `GROUP/?`.
    """

    time: float
    group: str
    seq: int  # from 1 in each group
    op: str
    shape: str  # "4x16", and commas between several tensors
    dtype: str
    argument: str  # the reduction, root or tag
    # A framework's own collective has what it carries, "gradient", "parameters" or "activations", or else its name.
    # Any other has "async" if its caller need not wait, or else "".
    role: str
    step: int
    where: str | None
    handling: str | None = None  # the exception that was in flight
    thread: str | None = None  # None: the training thread, which is the main one or one of autograd's
    origin: str | None = None  # the line that set that thread to work
    framework: str = "ddp"  # that issued it, if the role says that one did
    module: str | None = None  # that it serves; `where` is then the line of that module's forward pass
    backward: bool = False  # it serves that module's backward pass
    overlaps: bool = False  # it is a framework's, and its caller need not wait
    callers: int | None = None  # the id of its Callers

    @property
    def is_frameworks(self) -> bool:
        return self.role not in ("", "async")

    @property
    def is_async(self) -> bool:
        return self.overlaps or self.role == "async"


class Done(NamedTuple):
    """Written when a collective is seen to have succeeded, which may be a little after it did."""

    time: float
    group: str
    seq: int
    arrival_ms: float | None  # when the rank's device reached it, since the ranks last moved in step


class StepEnd(NamedTuple):
    time: float
    step: int
    time_ms: float
    input_ms: float
    forward_ms: float
    backward_ms: float
    between_ms: float  # after the last update and before this one, but for input
    gc_ms: float
    cpu_wait_ms: float  # runnable, but waiting for a core
    memory_mib: float
    reductions: int  # backward passes that reduced one model's gradients
    group: str | None  # the ranks that should each have other inputs
    input_elements: int
    input_hash: int | None
    where: str | None  # of the backward pass
    waited_ms: float | None = None  # for other ranks, on its device; measured only where the model is split
    stage: int | None = None  # its first in a pipeline
    busy_cpu_wait_ms: float | None = None  # the part of cpu_wait_ms outside `waited_ms`; not known on a GPU


class Digest(NamedTuple):
    """A checksum of each parameter. Replicas with the same `reduced` and `updates_since` must agree."""

    time: float
    step: int  # -1: before the first update
    group: str
    reduced: int  # the seq of the last gradient all-reduce
    updates_since: int
    layout: int
    checksums: str  # eight hexadecimal digits each
    learning_rates: list[float]
    joining: bool  # under DDP's join()
    where: str | None


class NonFinite(NamedTuple):
    time: float
    step: int
    backward: int  # which of the step's backward passes; -1 is before the first
    source: str  # "loss", "gradient" or "all-reduced value" before its all-reduce, or "weights" after the update
    names: list[str]
    where: str | None


class Unreduced(NamedTuple):
    """A backward pass left a bucket incomplete, and the rank went on."""

    time: float
    step: int
    names: list[str]  # the first few
    total: int
    where: str | None


class Dropped(NamedTuple):
    """Training forward passes whose backward never ran, before the gradient all-reduce `seq`."""

    time: float
    step: int
    group: str
    seq: int
    forwards: int
    where: str | None


class Epoch(NamedTuple):
    """A pass over a shuffling loader that is trained on."""

    time: float
    step: int
    dataset: int
    order: int  # a hash of its first indices
    previous_order: int | None
    where: str | None


Held = Literal["host", "default stream", "side stream"]


class Blocked(NamedTuple):
    """Part of a Heartbeat: a collective that the training thread waits for, with no timeout of its own."""

    group: str
    seq: int
    on_gpu: bool
    holds: Held  # of several that hold the host, any one may be the one that it waits for


class Heartbeat(NamedTuple):
    """Only the last one is kept."""

    time: float
    progress: int  # changes whenever the rank gets anything done
    idle_s: float
    step: int
    phase: str
    patient: bool  # it is setting up or checking, which may take any time
    issued: dict[str, int]  # the last seq in each group
    broken: bool  # the journal could not be written in full
    blocked: bool = False  # it waits for a work, or stands inside torch.distributed
    where: str | None = None  # this and the stack only when it is idle
    stack: list[str] = []  # noqa: RUF012  innermost last
    fact_bytes: int = 0  # written so far, by which a reader knows that some are missing
    waits: list[Blocked] | None = None  # None: the journal does not say
    threads: list[str] = []  # noqa: RUF012  the others that may yet issue a collective


Fact = (
    Process
    | Joining
    | Joined
    | Left
    | Crash
    | Group
    | NewGroup
    | GroupMade
    | Layout
    | Callers
    | Averaging
    | Screening
    | Race
)
Event = Issue | Done | StepEnd | Digest | NonFinite | Unreduced | Dropped | Epoch
