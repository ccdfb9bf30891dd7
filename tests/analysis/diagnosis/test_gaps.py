"""`diagnose` on real run folders in which one rank's journal was damaged."""

import itertools
import json
import shutil
import signal

import pytest

from harness import FIXTURES, TINY_REDUCER, call

FAULTS = ("exception", "stall", "exit_early", "wrong_shape", "corrupt_weights")
DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "half the lines": lambda path: path.write_bytes(
        b"".join((lines := path.read_bytes().splitlines(keepends=True))[: len(lines) // 2])
    ),
}
PARTS = ("*", "facts.jsonl", "0.jsonl")


@pytest.fixture(scope="module")
def failed(module_lab):
    """Rank 1 of 3 is at fault in each."""
    sweep = module_lab(
        *TINY_REDUCER,
        "world_size=3",
        f"fault={','.join(FAULTS)}",
        "fault.rank=1",
        "fault.step=3",
        "steps=6",
        "workload.backward_delay_ms=40",  # only a heartbeat after the lost lines shows a cut at a line's end
        "hang_timeout_s=2",
        "-m",
    )
    return dict(zip(FAULTS, (job.path for job in sweep.passed().jobs), strict=True))


def damaged(source, copy, rank, damage, part="*", without=()):
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns(".hydra", *without))
    for path in copy.glob(f"journal/rank{rank}.*.{part}"):
        DAMAGES[damage](path)
    return copy


def errors_of(folder):
    code, output = call("diagnose", folder, "--format", "json")
    return code, [finding for finding in json.loads(output)["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_runs_own_conclusion_stands_in_for_a_torn_journal(failed, fault, tmp_path):
    whole = errors_of(failed[fault])
    assert whole[0] == 1
    for number, case in enumerate(itertools.product((0, 1), DAMAGES)):
        assert errors_of(damaged(failed[fault], tmp_path / str(number), *case)) == whole, case


@pytest.mark.parametrize("fault", FAULTS)
def test_without_it_there_is_still_no_pass_and_no_innocent_rank_is_blamed(failed, fault, tmp_path):
    kinds = {errors_of(failed[fault])[1][0]["kind"], "unexplained_failure"}
    for number, case in enumerate(itertools.product((0, 1), DAMAGES, PARTS)):
        copy = damaged(failed[fault], tmp_path / str(number), *case, without=("result.json", "findings.jsonl"))
        code, errors = errors_of(copy)
        assert code in (1, 3), case
        assert all(error["ranks"] in ([], [1]) and error["kind"] in kinds for error in errors), (case, errors)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["drill", "watch"])
def test_the_same_holds_for_a_released_format(name, damage, tmp_path):
    source = FIXTURES / "format_1" / name
    assert errors_of(damaged(source, tmp_path / "a", 1, damage)) == errors_of(source)
    code, output = call("diagnose", damaged(source, tmp_path / "b", 1, damage, without=("result.json",)))
    assert code in (1, 3) and "No findings" not in output and "the journal of rank 1 is missing" in output


def test_a_failed_check_is_no_pass_and_a_torn_journal_fails_no_healthy_run(lab, tmp_path):
    healthy = lab(*TINY_REDUCER, "steps=2").passed()
    unmet = shutil.copytree(healthy.path, tmp_path / "unmet")
    check = {"name": "busbw", "passed": False, "detail": "too slow"}
    (unmet / "result.json").write_text(json.dumps(healthy.result | {"status": "failed", "checks": [check]}))
    code, output = call("diagnose", unmet)
    assert code == 1 and "unexplained_failure: The run failed: the check busbw failed: too slow" in output
    for number, damage in enumerate(DAMAGES):
        assert errors_of(damaged(healthy.path, tmp_path / f"copy{number}", 1, damage)) == (0, [])


def test_a_rank_that_gloo_aborts_is_not_blamed_when_the_odd_ranks_journal_is_lost(failed, tmp_path):
    copy = damaged(failed["wrong_shape"], tmp_path / "run", 1, "missing", without=("result.json", "findings.jsonl"))
    for rank in range(3):
        end = json.loads((copy / f"exit_rank{rank}.json").read_text())
        end |= {"code": -signal.SIGABRT, "stopped_at": None} if rank == 0 else {"stopped_at": end["time"]}
        (copy / f"exit_rank{rank}.json").write_text(json.dumps(end))
    code, errors = errors_of(copy)
    assert (code, [(error["cause"], error["ranks"]) for error in errors]) == (1, [("lost_journal", [])])
