"""Runs the lab for tests: in this process, where jobs share the warm server, or as a user would."""

import contextlib
import csv
import io
import itertools
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from ddp_lab.cli.main import main

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
SPECIMENS = ("--config-dir", str(FIXTURES / "lab"))
RANK_INFO, SUMS = FIXTURES / "scripts" / "rank_info.py", FIXTURES / "scripts" / "sums.py"
WARM = ("--config-dir", str(FIXTURES / "warm"), "launcher=warm")  # for a script, without a fresh interpreter
TINY_REDUCER = ("workload=reducer", "workload.param_count=4", "workload.param_mib=0.0625")


@dataclass
class Outcome:
    code: int
    output: str
    path: Path

    @property
    def result(self):
        return self.json("result.json")

    @property
    def jobs(self):
        folders = sorted((path for path in self.path.iterdir() if path.is_dir()), key=lambda path: int(path.name))
        return [Outcome(self.code, self.output, folder) for folder in folders]

    def json(self, name):
        return json.loads((self.path / name).read_text())

    def steps(self, rank=0):
        return [json.loads(line) for line in (self.path / f"metrics_rank{rank}.jsonl").read_text().splitlines()]

    def log(self, rank):
        return (self.path / f"log_rank{rank}.txt").read_text()

    def said(self, rank):
        """What a script has given to fixtures/scripts/testimony.py's `say`."""
        return (self.path / f"said_rank{rank}.txt").read_text()

    def rank_infos(self):
        """What the script RANK_INFO said on each rank."""
        return [json.loads(self.said(rank).splitlines()[0]) for rank in range(self.json("job.json")["world_size"])]

    def first_finding(self, *fields):
        return tuple(self.result["findings"][0][field] for field in fields)

    def ended(self, process, timeout_s=120):
        """This outcome, once its process has ended."""
        try:
            self.output = process.communicate(timeout=timeout_s)[0]
        finally:
            process.kill()
        self.code = process.returncode
        return self

    def table(self, name):
        with (self.path / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def check(self, name):
        return next(check for check in self.result["checks"] if check["name"] == name)

    def passed(self):
        assert self.code == 0, self.output
        return self


class Lab:
    def __init__(self, folder, device="cpu"):
        self._folder, self._numbers, self._device = folder, itertools.count(), device

    def __call__(self, *arguments):
        arguments, path = self._complete(arguments)
        return Outcome(*call(*arguments), path)

    def start(self, *arguments, **options):
        """A real process, and the folder that it writes."""
        arguments, path = self._complete(arguments)
        return start(*arguments, **options), Outcome(0, "", path)

    def _complete(self, arguments):
        path = self._folder / f"run{next(self._numbers)}"
        arguments = list(map(str, arguments))
        ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
        command = arguments[:1] if arguments[:1] in (["watch"], ["verify"], ["tune"]) else []
        extra = [f"hydra.{'sweep' if '-m' in ours else 'run'}.dir={path}"]
        if not any(argument.startswith("device=") for argument in ours):
            extra.append(f"device={self._device}")
        return [*command, *extra, *arguments[len(command) :]], path


def call(*arguments):
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # with another environment, each test would get a new server
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main(list(map(str, arguments)))
    return code, output.getvalue()


def start(*arguments, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "ddp_lab", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
    return subprocess.Popen(command, **options)


def usable(transformers_class):
    """Older transformers releases have only a placeholder for some image processors, unless torchvision is there."""
    if getattr(transformers_class, "is_dummy", False):
        pytest.skip("this release of transformers needs torchvision for it")
    return transformers_class


def shared_memory_files():
    """Without MPI's, which belong to tests that run beside this one."""
    return {name for name in os.listdir("/dev/shm") if not re.search("vader|sm_segment|mpi|ucx|pmix", name)}


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError, KeyError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"not true after {timeout_s} s")
