"""The jobs that the doctor runs. Each changes one choice, and keeps the others at what works anywhere."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

_SMALL = {"launcher": "local", "backend": "auto", "precision": "fp32", "world_size": "2", "nodes": "1"}
_BRIEF = {"steps": "2", "warmup_steps": "1", "fault": "none"}
_COLLECTIVES = {"workload": "collectives", "workload.op": "all", "workload.max_bytes": "1K"}
_TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


@dataclass(frozen=True)
class Trial:
    """One command: a job for each of `values`, as a sweep over `key` where there are several."""

    kind: str
    key: str
    values: Sequence[str]
    settings: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""  # of each value, in its row's name
    starter: Sequence[str] = ()  # what runs the lab, as the interpreter's arguments

    def name_of(self, value: str) -> str:
        return self.prefix + value

    def command(self, users: Sequence[str], folder: str) -> list[str]:
        """`users` are the user's own arguments, and `folder` is in Hydra's quotes."""
        ours = {**_SMALL, **_BRIEF, **self.settings, self.key: ",".join(self.values)}
        theirs = [word for word in users if word.lstrip("+").partition("=")[0] not in ours]
        place = [f"hydra.sweep.dir={folder}", "-m"] if len(self.values) > 1 else [f"hydra.run.dir={folder}"]
        overrides = [f"{key}={value}" for key, value in ours.items()]
        return [sys.executable, *self.starter, "-m", "ddp_lab", *theirs, *overrides, *place]


def all_trials(options: Callable[[str], list[str]]) -> Iterator[Trial]:
    """`options` gives a config group's options, the user's own among them."""
    yield Trial("device", "device", ["cpu", "cuda"], {"workload": "mlp", "backend": "gloo"})
    yield Trial(
        "backend", "backend", [name for name in options("backend") if name not in ("auto", "mpi")], _COLLECTIVES
    )
    for_mpi = _COLLECTIVES | {"launcher": "mpirun", "backend": "mpi"}
    yield Trial("backend", "backend.implementation", ["mpi4py", "native"], for_mpi, prefix="mpi/")
    yield Trial("precision", "precision", options("precision"), {"workload": "mlp"})
    for name in options("launcher"):
        settings = _COLLECTIVES | {"workload.op": "all_reduce", "backend": "gloo", "device": "cpu"}
        if name == "kubeflow":
            settings["kubeflow.volume_claim"] = "results"
        starter = (*_TORCHRUN, "--local-addr=127.0.0.1") if name == "external" else ()
        yield Trial("launcher", "launcher", [name], settings, starter=starter)
