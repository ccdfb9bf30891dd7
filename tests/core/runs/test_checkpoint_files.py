import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.checkpoints import named_checkpoint, newest_intact, prune, write_checkpoint

STATE = bytes(range(200))


def write(run, step):
    return write_checkpoint(run, step, {"seed": 0}, lambda file: file.write(STATE), lambda: None)


def test_a_run_its_checkpoints_one_of_them_and_a_file_of_that_can_be_named(tmp_path):
    write(tmp_path, 9)
    newest = write(tmp_path, 10)
    for path in (tmp_path, tmp_path / "checkpoints", newest.path, newest.state_file):
        assert named_checkpoint(str(path)) == (newest, [])


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(name=st.sampled_from(["state.pt", "checkpoint.json"]), share=st.none() | st.floats(0, 0.99))
def test_a_cut_or_missing_file_never_passes(tmp_path, name, share):
    older, newest = write(tmp_path, 1), write(tmp_path, 2)
    file = newest.path / name
    file.unlink() if share is None else os.truncate(file, int(share * file.stat().st_size))
    found, flaws = newest_intact(tmp_path)
    assert found == older and name in flaws[0]
    with pytest.raises(InvalidInput, match="damaged"):
        named_checkpoint(str(newest.path))


def test_what_is_no_checkpoint_is_named(tmp_path):
    def refusal(path):
        with pytest.raises(InvalidInput) as error:
            named_checkpoint(str(path))
        return str(error.value)

    assert "is not a folder" in refusal(tmp_path / "absent") and "is not a folder" in refusal("")
    assert "no checkpoint_every" in refusal(tmp_path)
    saved = write(tmp_path / "0", 1)
    assert f"such as {tmp_path / '0'}" in refusal(tmp_path)
    saved.state_file.unlink()
    assert "no whole checkpoint" in refusal(tmp_path / "0")
    (saved.path / "checkpoint.json").write_text(json.dumps({"checkpoint_version": 3}))
    assert "Upgrade ddp_lab" in refusal(tmp_path / "0")


def test_pruning_counts_no_newer_damaged_one_and_clears_leftovers(tmp_path):
    for step in (1, 2, 9):
        write(tmp_path, step)
    (tmp_path / "checkpoints" / ".step_00000005.partial").mkdir()
    prune(write(tmp_path, 3), keep=2)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step_00000002", "step_00000003", "step_00000009"]
