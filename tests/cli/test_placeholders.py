"""`{NAME}` in a script's arguments, from `args.NAME`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.cli.composer import Composer
from ddp_lab.cli.overrides import normalise
from ddp_lab.cli.plan import plan
from ddp_lab.cli.watch import script_overrides
from ddp_lab.core.placeholders import fill
from harness import FIXTURES, WARM, call

BRACED = st.lists(st.sampled_from([*"{}$\\ a1", "{a}", "{b}", "\\1"]), max_size=6).map("".join)
ECHO = FIXTURES / "scripts" / "echo.py"


def program(ours, command, config_dir=None):
    overrides, values = script_overrides("watch", ours, command)
    composer = Composer(config_dir, None, values)
    return list(plan(composer, composer.compose([normalise(text, False) for text in overrides])).program)


@given(BRACED, BRACED)
def test_a_value_arrives_whole_and_braces_without_a_key_stay(value, other):
    assert fill(["{a}", "x={a}{b}"], {"a": value, "b": other}) == [value, f"x={value}{other}"]
    assert fill([value], {"unused": other}) == [value]


@pytest.mark.parametrize("value", ["1.10", "007", "1e-3", "True", "a b", "é/~=x", "-1", ""])
def test_a_value_is_kept_as_typed(value):
    assert program([f"+args.v={value}"], ["-m", "train", "{v}"]) == ["-m", "train", value]


def test_an_overlay_fills_a_command_and_the_command_line_wins(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("args:\n  v: 1.10\n  flag: no\n  n: ${world_size}\n  bs: 8\n")
    words = program(["experiment=mine", "+args.bs=16"], ["sh", "-c", "x {v} {flag} {n} {bs} ${bs}"], str(tmp_path))
    assert words == ["sh", "-c", "x 1.10 no 2 16 ${bs}"]
    (tmp_path / "experiment" / "none.yaml").write_text("args:\n  # v: 1\n")
    assert program(["experiment=none"], ["sh", "{v}"], str(tmp_path)) == ["sh", "{v}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"watch +args.bs=1,2 -m -- {ECHO} {{batch}}", "args.bs fills nothing: no argument of a watched script holds"),
        (f"watch +args.bs=1 -- {ECHO} {{batch}}", "Nothing fills {batch}."),
        ("+args.bs=1", "args.bs fills nothing"),
        (f"watch +args.bs=1,2 -- {ECHO} {{bs}}", "has several values. Add -m"),
        (f"watch +args.k=hunter2hunter2 -- {ECHO} --api-key {{k}}", "args.k fills in a secret"),
    ],
)
def test_refusals(lab, arguments, message):
    run = lab(*arguments.split())
    assert run.code == 2 and message in run.output and "hunter2" not in run.output and not run.path.exists()


def test_a_sweep_is_named_by_its_keys_and_keeps_a_secret(lab):
    keys = ("+args.v=1.1,1.10", "+args.api_key=hunter2hunter2", "world_size=1")
    sweep = lab("watch", *WARM, *keys, "-m", "--", ECHO, "{v}", "--api-key", "{api_key}").passed()
    assert [job.said(0).split() for job in sweep.jobs] == [[v, "--api-key", "hunter2hunter2"] for v in ("1.1", "1.10")]
    assert '"label": "args.v=1.10"' in call("compare", sweep.path, "--format", "json")[1]
    files = [path for path in sweep.path.rglob("*") if path.is_file() and not path.name.startswith("said")]
    assert "hunter2" not in sweep.output and not [path for path in files if b"hunter2" in path.read_bytes()]


def test_optuna_draws_the_values(lab):
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "+args.lr=interval(0.1,0.2)", "world_size=1")
    sweep = lab("watch", *WARM, *search, "-m", "--", ECHO, "{lr}")
    rates = {float(job.said(0)) for job in sweep.jobs}
    assert len(rates) == 2 and all(0.1 <= rate <= 0.2 for rate in rates)
