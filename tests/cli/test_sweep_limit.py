"""A sweep that could never be composed is refused before it takes any time or memory."""

import pytest

from ddp_lab.cli.composer import Composer
from harness import call


@pytest.mark.parametrize(
    "overrides",
    [
        "repeat=range(0,100000000) -m",
        "repeat=shuffle(range(0,100000000000000000000000)) -m",
        "bucket_cap_mb=range(1,2,0.000000001) -m",
        "repeat=range(100) seed=range(100) steps=1,2 -m",
        "repeat=range(0,100000000) seed=range(0) -m",
        "repeat=range(1000) fault=glob(*) -m",
        "repeat=range(1000) experiment=fault_drill -m",
    ],
)
def test_too_many_jobs(overrides, tmp_path):
    code, output = call(*overrides.split(), f"hydra.sweep.dir={tmp_path}/sweep")
    assert code == 2 and "more than 10,000 jobs" in output and not list(tmp_path.iterdir())


def test_a_range_without_an_end():
    code, output = call("repeat=range(0,5,0)", "-m")
    assert code == 2 and "step of 0" in output


def test_the_limit_itself_is_allowed():
    assert Composer().compose_sweep(["repeat=range(100)", "seed=range(100)"]).hydra.overrides.task
