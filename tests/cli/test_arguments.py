"""A script's arguments reach it as they were typed."""

import json
import os

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ddp_lab.cli.composer import Composer
from ddp_lab.cli.overrides import normalise
from ddp_lab.cli.plan import plan
from ddp_lab.cli.watch import script_overrides
from harness import WARM, call

LATIN_1 = os.fsdecode(b"caf\xe9")
PIECES = st.sampled_from([*"\\'\"{}[],=:$ \n#1?é", "${", "???", "${x}", "null", LATIN_1])
LOOK_ALIKES = "1.10 True false null 007 1e3 1_000 +1 inf nan ??? --lr=0.1 é ~/x {a:1} int(1) a:b -1 0.5".split()  # noqa: SIM905


def arguments(ours, after=(), config_dir=None):
    overrides, values = script_overrides("watch", ours, ["-m", "train", *after])
    composer = Composer(config_dir, None, values)
    return list(plan(composer, composer.compose([normalise(text, False) for text in overrides])).program[2:])


@settings(max_examples=10)
@given(st.lists(st.lists(PIECES, max_size=5).map("".join), min_size=40, max_size=40))
@example(LOOK_ALIKES)
def test_any_word_after_the_dashes(words):
    assert arguments([], words) == words


def test_words_in_a_list():
    words = [*LOOK_ALIKES, f"{LATIN_1}.csv", "two words"]
    assert arguments([f"workload.args=[{','.join(words)}]"]) == words
    assert arguments([r"""workload.args=[ 'a,b', "1.10" ,a\,b,${steps},'???']"""]) == [
        "a,b",
        "1.10",
        "a,b",
        "20",
        "???",
    ]


def test_words_in_an_overlay(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "ours.yaml").write_text("workload:\n  args: [1.10, True, no, 010, 1:30, null, 7, '8']\n")
    words = ["1.10", "True", "no", "010", "1:30", "null", "7", "8"]
    assert arguments(["experiment=ours"], config_dir=tmp_path) == words
    assert arguments(["experiment=ours"], ["mine"], config_dir=tmp_path) == ["mine"]


def test_a_sweep_adds_to_the_arguments_after_the_dashes(lab, tmp_path):
    script, seen = tmp_path / f"{LATIN_1}.py", tmp_path / "seen.jsonl"
    script.write_text(f"import json, sys\nprint(json.dumps(sys.argv[1:]), file=open({str(seen)!r}, 'a'), flush=True)\n")
    swept = "workload.args=[--bs,16],[--ver,1.10,--flag,True]"
    sweep = lab("watch", *WARM, "world_size=1", "-m", swept, "--", script, "--data", LATIN_1, "???")
    expected = [["--data", LATIN_1, "???", *more] for more in (["--bs", "16"], ["--ver", "1.10", "--flag", "True"])]
    assert [json.loads(line) for line in seen.read_text().splitlines()] == expected, sweep.output
    assert [list(map(str, job.json("job.json")["workload"]["args"])) for job in sweep.jobs] == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [("workload.args=foo", "workload.args=foo is no list"), ("workload.script=other.py", "named after --")],
)
def test_what_would_be_dropped_is_refused(override, message):
    code, output = call("watch", override, "--", __file__, "--data", "foo")
    assert code == 2 and message in output
