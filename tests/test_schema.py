from pathlib import Path
from typing import Literal

import pytest

from ddp_lab import schema
from ddp_lab.errors import ConfigError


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
