"""The proof of a deadlock, on real ranks. Its finer points are in test_rules.py."""

import threading

import pytest

from ddp_lab.analysis.diagnosis import deadlock
from ddp_lab.analysis.diagnosis.rules import assess
from ddp_lab.analysis.diagnosis.wait_graph import WaitGraph
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.folder import RunFolder
from harness import FIXTURES, WARM

WAITS, PROGRAMS = FIXTURES / "scripts" / "waits.py", FIXTURES / "scripts" / "random_programs.py"


def watch(lab, *scenarios):
    return lab("watch", *WARM, "world_size=3", "hang_timeout_s=30", "--", WAITS, *scenarios)


def errors(outcome):
    return [finding for finding in outcome.result["findings"] if finding["severity"] == "error"]


def test_waits_that_look_like_a_circle_do_not_stop_a_healthy_job(lab):
    scenarios = ("background_save", "early_receives", "circle_that_a_thread_opens", "circle_that_a_timeout_opens")
    outcome = watch(lab, *scenarios, "control_message").passed()
    assert {finding["kind"] for finding in outcome.result["findings"]} <= {"oversubscribed"}
    assert outcome.result["notes"] == []


def test_no_random_healthy_program_is_ever_taken_for_deadlocked(lab, tmp_path, monkeypatch):
    """Time runs ten times as fast for the ranks' heartbeats and for the proof, which is tried without a break."""
    monkeypatch.setattr(deadlock, "_BLOCKED_S", 0.01)
    has_ended, verdicts, circles = threading.Event(), [], []

    def keep_looking():
        while not has_ended.wait(0.01):
            try:
                evidence = read_evidence(RunFolder(tmp_path / "run0"), 2**13)
            except InvalidInput:  # it has not begun
                continue
            verdicts.append(assess(evidence)[1])
            circles.append(len(WaitGraph(evidence).holds) > 1)

    looker = threading.Thread(target=keep_looking)
    looker.start()
    try:
        outcome = lab("watch", *WARM, "world_size=4", "hang_timeout_s=30", "--", PROGRAMS, 0, 40, 0.12)
    finally:
        has_ended.set()
        looker.join()
    assert errors(outcome.passed()) == [] and set(verdicts) == {None}
    assert sum(circles) > 10  # the looks did find several ranks blocked at once


@pytest.mark.parametrize("scenario", ["circle_in_backward", "circle_in_a_functional_wait"])
def test_a_wait_inside_torchs_cpp_code_counts(lab, scenario):
    outcome = watch(lab, scenario)
    (finding,) = errors(outcome)
    assert (finding["ranks"], RunFolder(outcome.path).read_ending().reason) == ([1], "failed")
    assert "wait for each other" in finding["message"]


def test_a_mismatch_that_would_complete_is_not_stopped_while_a_rank_is_late(lab):
    outcome = watch(lab, "late_for_wrong_values")
    assert [(finding["kind"], finding["ranks"]) for finding in errors(outcome)] == [("collective_mismatch", [1])]
    assert RunFolder(outcome.path).read_ending().reason == "finished"


def test_two_threads_that_race_on_one_group_blame_no_rank_but_the_line_that_set_the_thread_to_work(lab):
    (finding,) = errors(watch(lab, "race"))
    line = next(number for number, text in enumerate(WAITS.read_text().splitlines(), 1) if text.endswith("# race"))
    assert (finding["kind"], finding["cause"], finding["ranks"]) == ("collective_mismatch", "thread_race", [])
    assert finding["where"].endswith(f"waits.py:{line}") and "new_group()" in finding["advice"]


def test_a_race_in_which_the_order_held_is_a_warning(lab):
    assert watch(lab, "lucky_race").passed().first_finding("severity", "cause") == ("warning", "thread_race")
