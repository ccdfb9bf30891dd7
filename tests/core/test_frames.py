import faulthandler
import inspect
import time
from types import SimpleNamespace

import pytest
import torch

from ddp_lab import Batch
from ddp_lab.core import frames
from ddp_lab.core.runs.events import Heartbeat
from ddp_lab.core.step import Step
from ddp_lab.recorder.core import _with_stack
from ddp_lab.training.feed import Feed

TORCH, LIBRARY = "/venv/site-packages/torch/nn.py", "/venv/site-packages/trainer.py"
LOOP, FEED = f"{frames.PACKAGE}training/loop.py", f"{frames.PACKAGE}training/feed.py"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([TORCH, LIBRARY, "/home/model.py", "/home/train.py"], "/home/model.py:3"),
        ([TORCH, LIBRARY, LOOP, FEED], "ddp_lab/training/loop.py:3"),
        ([TORCH, LIBRARY, LIBRARY], "trainer.py:2"),
        ([TORCH, "<string>"], None),
        ([], None),
    ],
)
def test_the_nearest_line(files, expected):
    assert frames.nearest_line(zip(files, range(1, 9), strict=False)) == expected


def test_the_calling_line_is_found_behind_a_library():
    call = eval(compile("lambda function: function()", LIBRARY, "eval"))
    assert call(frames.calling_line).endswith(f"test_frames.py:{inspect.currentframe().f_lineno}")


def test_a_loop_that_waits_for_its_input_thread_stands_where_that_thread_does(tmp_path):
    seen = []

    def look():
        heartbeat = _with_stack(Heartbeat(0, 0, 1, 0, "input", False, {}, False))
        with (tmp_path / "dump").open("w+") as file:
            faulthandler.dump_traceback(file)
            file.seek(0)
            return heartbeat.stack, [name for _, _, name in frames.parse_dump(file.read())]

    def batches(_ctx):
        while not any(line.endswith(" in take") for line in look()[0]):
            time.sleep(0.01)
        seen.extend(look())
        yield Batch(torch.zeros(1), samples=1)

    job = SimpleNamespace(seed=0, grad_accum=1, total_steps=2)
    ctx = SimpleNamespace(job=job, rank=0, world_size=1, device=torch.device("cpu"))
    feed = Feed(ctx, SimpleNamespace(batches=batches, prefetches=lambda: True), SimpleNamespace(place=lambda x: x))
    feed.prepare_after(Step(0, 0))
    feed.take(Step(1, 1))
    in_heartbeat, in_dump = seen
    names = [line.rpartition(" in ")[2] for line in in_heartbeat]
    assert names.index("take") < names.index("batches")
    assert in_dump.index("batches") < in_dump.index("take")


def test_a_busy_input_thread_is_not_blamed_for_a_loop_that_stands_elsewhere():
    reader, main = [("/home/data.py", 1, "batches"), (FEED, 2, "_read")], [(TORCH, 3, "backward"), (LOOP, 4, "run")]
    assert frames.follow_input(main, [reader]) == main


def test_torch_is_known_also_outside_site_packages(tmp_path):
    """A project's own folder of that name is still the user's."""
    built, own = tmp_path / "pytorch" / "torch", tmp_path / "project" / "torch"
    for folder in (built, own):
        folder.mkdir(parents=True)
    (built / "torch_version.py").touch()
    stack = [(f"{built}/distributed/distributed_c10d.py", 1), (f"{own}/train.py", 2)]
    assert frames.nearest_line(stack) == f"{own}/train.py:2"
