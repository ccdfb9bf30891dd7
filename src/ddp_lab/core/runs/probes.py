"""probe_rank{r}.json: what `probe_buckets` measured on one rank."""

from dataclasses import dataclass

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.files import read_json
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.records import restore

TUNING_FILE = "tuning.json"


@dataclass(frozen=True)
class Gradient:
    bytes: int
    dtype: str
    device: str
    sparse: bool


@dataclass(frozen=True)
class Model:
    """One DDP wrapper."""

    gradients: list[Gradient]  # in the order of DDP's own indices
    own_caps_mb: list[float]  # what a script asked for; empty for torch's default
    rebuilds: bool  # whether DDP sorts its buckets by when the gradients come
    rebuilt: list[list[int]] | None  # DDP's own account of the probe's buckets, once it has
    copies_back: bool  # without gradient_as_bucket_view
    skips_unused: bool  # skip_all_reduce_unused_params


@dataclass(frozen=True)
class Backward:
    """A backward pass that reduced. Its times count from its end, which comes at once on all ranks."""

    step: int
    ready_ms: list[list[float | None]]  # [model][gradient]; None without a gradient, empty if the model took no part
    queued_ms: list[list[float | None]]  # when the host got there, which on a GPU is earlier
    cores: float  # how many the rank kept busy until its last gradient


@dataclass(frozen=True)
class Cost:
    """What reducing one bucket takes, with the job's comm hook."""

    dtype: str
    bytes: int
    issue_ms: float  # until the call returns
    alone_ms: float  # from the call to the result, on an idle group
    queued_ms: float  # for each of many in a row
    drag_ms: float  # by how much it delays computation that is long enough to hide it
    copy_ms: float  # from the bucket back to the gradients


@dataclass(frozen=True)
class Probe:
    group: list[int]  # the ranks that reduce together
    backend: str
    on_gpu: bool
    compiled: bool
    hook: str | None  # the comm hook's name
    hook_timed: bool  # false if it cannot be called outside DDP, so that plain all-reduces were timed
    load_cores: float  # how many the computation behind drag_ms kept busy
    models: list[Model]
    backwards: list[Backward]
    costs: list[Cost]


def write_probe(files: RankFiles, probe: Probe) -> None:
    files.write_json("probe", probe)


def has_probe(files: RankFiles) -> bool:
    return files.path("probe", "json").exists()


def read_probe(files: RankFiles) -> Probe:
    path = files.path("probe", "json")
    try:
        probe = restore(Probe, read_json(path), strict=True)
        _check(probe)
    except (TypeError, ValueError):
        raise InvalidInput(f"{path} is missing or damaged. Run tune again.") from None
    return probe


def _check(probe: Probe) -> None:
    for index, model in enumerate(probe.models):
        count = len(model.gradients)
        if model.rebuilt is not None and sorted(i for bucket in model.rebuilt for i in bucket) != list(range(count)):
            raise ValueError("the buckets do not hold each gradient once")
        for backward in probe.backwards:
            if len(backward.ready_ms) != len(probe.models) or len(backward.queued_ms) != len(probe.models):
                raise ValueError("a backward pass is of other models")
            if {len(backward.ready_ms[index]), len(backward.queued_ms[index])} not in ({0}, {count}):
                raise ValueError("a backward pass is of other gradients")
    if not (probe.group and probe.models) or any(cost.bytes <= 0 or cost.alone_ms <= 0 for cost in probe.costs):
        raise ValueError("nothing was timed")
