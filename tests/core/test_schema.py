import typing
from pathlib import Path
from typing import Literal

import pytest
import yaml

from ddp_lab.core import schema
from ddp_lab.core.errors import ConfigError, InvalidInput
from ddp_lab.core.job import GROUPS, Settings, locate
from harness import ROOT, call


class Plain:
    def __init__(
        self,
        size: int,
        rate: float | None = None,
        mode: Literal["on", "off"] = "on",
        dims: tuple[int, ...] = (),
        home: Path = Path(),
        free=None,
    ):
        self.values = size, rate, mode, dims, home, free


def test_a_plain_constructor_is_a_schema_too():
    built = schema.build(
        Plain, {"size": "3", "rate": 2, "mode": False, "dims": [1, 2.0], "home": "/a", "free": {"a": 1}}
    )
    assert built.values == (3, 2.0, "off", (1, 2), Path("/a"), {"a": 1})


@pytest.mark.parametrize(
    ("values", "expected"),
    [({}, "x.size has no default"), ({"size": True}, "x.size=true is not valid"), ({"size": 1, "dims": 3}, "a list")],
)
def test_refusals(values, expected):
    with pytest.raises(ConfigError, match=expected):
        schema.build(Plain, values, "x.")


POSTPONED = """
from __future__ import annotations
from dataclasses import dataclass
from typing import TYPE_CHECKING
import os
if TYPE_CHECKING:
    from collections.abc import Sequence
    import torch
Width = int

@dataclass
class Fields:
    dtype: torch.dtype | None = None
    absent: os.absent = None
    width: Width = 1
    dims: Sequence[int] = ()

class Constructor:
    def __init__(self, dtype: torch.dtype = None, absent: os.absent = None, width: Width = 1, dims: Sequence[int] = ()):
        self.dtype, self.width, self.dims = dtype, width, dims
"""
HEIR = """
import dataclasses, postponed
@dataclasses.dataclass
class Heir(postponed.Fields):
    depth: "int" = 1
"""


@pytest.mark.parametrize("target", ["postponed.Fields", "postponed.Constructor", "heir.Heir"])
def test_an_annotation_that_cannot_be_resolved_costs_no_other_key_its_check(tmp_path, monkeypatch, target):
    (tmp_path / "postponed.py").write_text(POSTPONED)
    (tmp_path / "heir.py").write_text(HEIR)
    monkeypatch.syspath_prepend(tmp_path)
    cls = locate(target, "x")
    built = schema.build(cls, {"dtype": "anything", "width": "3", "dims": ["4"]})
    assert (built.dtype, built.width, built.dims) == ("anything", 3, [4])
    for name in ("width", "dims"):
        with pytest.raises(ConfigError, match=f"x.{name}=wide is not valid"):
            schema.build(cls, {name: "wide"}, "x.")


def numeric_keys():
    """Of the top level, its blocks, and every option that the lab ships."""
    options = (path for group in GROUPS for path in sorted((ROOT / "conf" / group).glob("*.yaml")))
    configs = ((path.parent.name, yaml.safe_load(path.read_text())) for path in options)
    targets = {config.get(group, config).get("_target_") for group, config in configs} - {None}
    blocks = [key.kind for key in schema.keys_of(Settings).values() if key.is_block]
    for cls in (Settings, *blocks, *(locate(target, "x") for target in sorted(targets))):
        for name, key in schema.keys_of(cls).items():
            if {int, float} & {key.kind, *typing.get_args(key.kind)}:
                yield cls, name, key


def test_every_numeric_key_states_its_limits_and_refuses_what_is_past_them():
    keys = list(numeric_keys())
    assert {"bucket_cap_mb", "sizes_kib", "delay_ms", "time", "max_count"} <= {name for _, name, _ in keys}
    for cls, name, key in keys:
        assert key.at_most is not None and (key.at_least, key.above) != (None, None), f"{cls.__name__}.{name}"
        required = {other: "survived" for other, each in schema.keys_of(cls).items() if each.default is schema.REQUIRED}
        for number in (-1, 2 * key.at_most + 1, 1e300, 10**400):
            with pytest.raises((InvalidInput, ConfigError), match=f"^{name}=.* is (too|not valid)"):
                schema.build(cls, required | {name: [number] if key.kind == list[int] else number})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("bucket_cap_mb=1e30", "bucket_cap_mb=1e+30 is too large. Use 1048576 or less."),
        ("world_size=5000 nodes=2", "Use at most 1024 ranks on each node."),
        ("workload=collectives workload.max_bytes=99999999G", "Use 1024G or less."),
    ],
)
def test_a_job_past_a_limit_is_refused_before_it_starts(lab, overrides, expected):
    outcome = lab(*overrides.split())
    assert outcome.code == 2 and expected in outcome.output and not outcome.path.exists()


def test_the_help_states_the_limits():
    assert "first bucket of 1. [above 0 up to 1048576]" in " ".join(call("--help")[1].split())
