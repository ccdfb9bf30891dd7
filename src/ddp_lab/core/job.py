"""The typed, validated Job: all that a rank needs to know, composed once by the parent."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ddp_lab.core import blocks, schema
from ddp_lab.core.errors import ConfigError, InvalidInput
from ddp_lab.core.expectations import Expectations
from ddp_lab.core.schema import MAX_MIB, MAX_RANKS, MAX_SECONDS, MAX_STEPS, setting

GROUPS = ("workload", "strategy", "backend", "launcher", "precision", "fault")
OVERLAYS = ("cluster", "experiment")
MAX_RANKS_PER_NODE = 1024
ONE_BUCKET_MB = MAX_MIB  # more than any model's gradients
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
_ONLY_STRATEGY_OF_OLD_RUNS = {"_name_": "ddp", "_target_": "ddp_lab.training.strategies.options.Ddp"}
_SET_BY_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The top-level config keys, which mean the same for every workload."""

    world_size: int = setting(
        2, f"Ranks in all, at most {MAX_RANKS_PER_NODE} on each node.", at_least=1, at_most=MAX_RANKS
    )
    nodes: int = setting(1, "Hosts that share the ranks equally.", at_least=1, at_most=MAX_RANKS)
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto takes a GPU where there is one.")
    env: dict[str, str | None] = setting({}, "The ranks' variables, as env.NAME=value; null unsets one.")
    args: dict[str, str] = setting({}, "+args.NAME=VALUE fills {NAME} in a watched script's arguments.")
    python: str | None = setting(None, "The ranks' interpreter; null for this one.")

    steps: int = setting(20, "Measured optimizer updates.", at_least=1, at_most=MAX_STEPS)
    warmup_steps: int = setting(3, "Updates run before the measured ones.", at_least=0, at_most=MAX_STEPS)
    grad_accum: int = setting(1, "Micro-batches per update on each rank.", at_least=1, at_most=2**16)
    no_sync: bool = setting(True, "Reduce gradients on the last micro-batch only; false reduces on each.")
    max_grad_norm: float | None = setting(None, "Clip the gradient to this norm; null for none.", above=0, at_most=1e30)
    seed: int = setting(
        0, "Seeds the weights, the order of the data and each rank's dropout.", at_least=0, at_most=2**62
    )
    eval_every: int | None = setting(
        None, "Run the workload's evaluate() every so many updates, besides at the end.", at_least=1, at_most=MAX_STEPS
    )
    compile: bool = setting(False, "Run the model under torch.compile.")
    activation_checkpointing: bool = setting(False, "Keep only each block's input, and run it again for the gradient.")

    bucket_cap_mb: float | None = setting(
        None,
        "DDP's bucket size in MiB. Null is torch's default: 25, after a first bucket of 1.",
        above=0,
        at_most=MAX_MIB,
    )
    find_unused_parameters: bool | None = setting(None, "DDP's argument; null leaves it alone.")
    static_graph: bool | None = setting(None, "DDP's argument; null leaves it alone.")
    gradient_as_bucket_view: bool | None = setting(None, "DDP's argument; null leaves it alone.")
    comm_hook: Literal["none", "fp16", "bf16", "powersgd"] | None = setting(
        None, "Gradient compression: none, fp16, bf16 or powersgd; null leaves it to the script or the workload."
    )

    timeout_s: float | None = setting(
        600, "The process group's timeout; null leaves it alone.", above=0, at_most=MAX_SECONDS
    )
    hang_timeout_s: float | None = setting(
        60, "Stop the job when nothing has progressed for this long; null never does.", above=0, at_most=MAX_SECONDS
    )

    checkpoint_every: int | None = setting(
        None, "Save after so many updates, and after the last.", at_least=1, at_most=MAX_STEPS
    )
    checkpoint_keep: int | None = setting(
        2, "How many checkpoints stay; null keeps all.", at_least=1, at_most=MAX_STEPS
    )
    resume_from: str | None = setting(None, "A run's folder, for its newest checkpoint, or one checkpoint's folder.")
    max_restarts: int = setting(
        0, "How often a job that lost a rank starts again from its checkpoint.", at_least=0, at_most=10**6
    )

    verify: bool | None = setting(
        None, "Check one reduced gradient against one process's. Null does so for models up to 256 MiB."
    )
    profile: Literal["none", "torch", "nsys"] | None = setting(
        None, "torch writes a trace per rank; nsys brackets the first measured step for Nsight Systems."
    )
    log_buckets: bool = setting(False, "Write when each gradient bucket was ready and reduced.")
    probe_buckets: bool = setting(False, "Train with one bucket, and measure what `tune` predicts from.")
    log_level: LogLevel = setting("info", "What rank 0 logs.")
    log_level_replica: LogLevel = setting("warning", "What the other ranks log.")

    output_root: str = setting("outputs", "Where runs land.")
    label: str | None = setting(None, "A name for the run; null uses its overrides.")
    repeat: int | Literal["auto"] = setting(
        0, "auto repeats a sweep until it has a verdict. Or sweep it, as 0,1,2.", at_least=0, at_most=2**62
    )
    repeat_max_rounds: int = setting(30, "repeat=auto ends after so many rounds.", at_least=1, at_most=1000)
    repeat_max_s: float = setting(600, "It begins no round that would end after this.", above=0, at_most=MAX_SECONDS)
    skip_finished: bool = setting(False, "Continue the sweep in hydra.sweep.dir, without its finished jobs.")

    torchrun: blocks.TorchrunSettings = field(default_factory=blocks.TorchrunSettings)
    accelerate: blocks.AccelerateSettings = field(default_factory=blocks.AccelerateSettings)
    mpirun: blocks.MpirunSettings = field(default_factory=blocks.MpirunSettings)
    slurm: blocks.SlurmSettings = field(default_factory=blocks.SlurmSettings)
    kubeflow: blocks.KubeflowSettings = field(default_factory=blocks.KubeflowSettings)
    expect: Expectations = field(default_factory=Expectations)

    @property
    def total_steps(self) -> int:
        return self.warmup_steps + self.steps

    @property
    def ddp_arguments(self) -> dict[str, Any]:
        """The arguments for DistributedDataParallel that the user chose."""
        names = ("bucket_cap_mb", "find_unused_parameters", "static_graph", "gradient_as_bucket_view")
        chosen = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return (chosen | {"bucket_cap_mb": ONE_BUCKET_MB}) if self.probe_buckets else chosen


@dataclass(frozen=True)
class Option:
    """The chosen option of a config group: a class and the arguments for it."""

    group: str
    name: str
    target: str
    arguments: Mapping[str, Any]

    def build(self) -> Any:
        return schema.build(locate(self.target, self.group), self.arguments, f"{self.group}.")


@dataclass(frozen=True)
class Origin:
    """How the job was asked for. No part of what the job is."""

    overrides: tuple[str, ...] = ()
    import_paths: tuple[str, ...] = ()  # where users' own classes are found
    cluster: str | None = None
    experiment: str | None = None
    paired: bool = False  # it is of a round of repeat=auto, whose number is its `repeat`
    sweep_started: float | None = None  # of such a job, by time.time. A sweep that is continued starts anew.


@dataclass(frozen=True, kw_only=True)
class Job(Settings):
    workload: Option
    strategy: Option
    backend: Option
    launcher: Option
    precision: Option
    fault: Option
    origin: Origin = Origin()

    @property
    def name(self) -> str:
        """The label, or else the overrides that made this job."""
        unnamed = ("repeat=", "repeat_max_", "skip_finished=", "output_root=", "hydra.", "hydra/")
        words = [word.lstrip("+").replace("'", "") for word in self.origin.overrides]
        return self.label or " ".join(w for w in words if not w.startswith(unnamed)) or "default"

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for group in GROUPS:
            option = getattr(self, group)
            data[group] = {"_name_": option.name, "_target_": option.target, **option.arguments}
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Job":
        """Convert every top-level key to its type. Raises ConfigError."""
        values = {"strategy": _ONLY_STRATEGY_OF_OLD_RUNS, **data}
        origin = schema.build(Origin, values.pop("origin", {}))
        options: dict[str, Any] = {group: _option(group, values.pop(group, None)) for group in GROUPS}
        return cls(**schema.typed(Settings, values), **options, origin=origin)

    def validate(self) -> None:
        """Refuse values out of range and impossible combinations. Raises InvalidInput."""
        schema.build(Settings, {name: getattr(self, name) for name in schema.keys_of(Settings)})
        if self.world_size % self.nodes and self.launcher.name != "external":  # there the user has placed them
            raise InvalidInput(
                f"world_size={self.world_size} cannot be shared equally by nodes={self.nodes}. "
                f"Use a multiple of {self.nodes}."
            )
        if self.world_size > self.nodes * MAX_RANKS_PER_NODE and self.launcher.name != "external":
            raise InvalidInput(
                f"world_size={self.world_size} is too large for nodes={self.nodes}. "
                f"Use at most {MAX_RANKS_PER_NODE} ranks on each node."
            )
        if self.repeat == "auto":
            raise InvalidInput("repeat=auto compares the jobs of a sweep. Give a key several values, and add -m.")
        if self.profile == "nsys" and self.device == "cpu":
            raise InvalidInput("profile=nsys needs a GPU, but device=cpu. Use profile=torch or device=cuda.")
        for name, value in self.env.items():
            if name in _SET_BY_LAUNCHERS:
                raise InvalidInput(f"env.{name}={value}: the launcher sets this variable itself. Remove it.")
            if name == "OMP_NUM_THREADS" and value and not re.fullmatch(r"[1-9]\d{0,3}(,\d+)*", value):
                raise InvalidInput(f"env.{name}={value} is no number of threads. Use 1 or more, or null.")
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise InvalidInput(f"env.{name} is not a variable's name. Use letters, digits and _.")


def add_import_paths(paths: Iterable[str]) -> None:
    """Make users' modules importable, without letting them shadow an installed package."""
    sys.path.extend(path for path in paths if path not in sys.path)


def locate(target: str, group: str) -> type:
    """The class that a `_target_` names."""
    module_name, _, class_name = target.rpartition(".")
    try:
        found = getattr(importlib.import_module(module_name), class_name)
    except Exception as error:
        raise ConfigError(
            f"{group}._target_={target} cannot be loaded: {type(error).__name__}: {error}. Write it as "
            "module.Class, with the module installed, in the working directory or in the --config-dir."
        ) from error
    if not isinstance(found, type):
        raise ConfigError(f"{group}._target_={target} is not a class. Write it as module.Class.")
    return found


def _option(group: str, node: Any) -> Option:
    if not isinstance(node, Mapping):
        raise ConfigError(
            f"{group} is a config group and cannot be set to {schema.show(node)}. In a YAML file, choose "
            f"its option with `defaults: [override /{group}: {schema.show(node)}]`.",
            group,
        )
    arguments = dict(node)
    name, target = arguments.pop("_name_", ""), arguments.pop("_target_", None)
    if not isinstance(target, str):
        raise ConfigError(f"{group}={name} names no class. Add `_target_: module.Class` to its YAML file.")
    return Option(group, name, target, arguments)
