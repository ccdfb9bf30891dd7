import re

import pytest

from ddp_lab.core.runs.events import Done, Issue
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.folder import RunFolder
from harness import FIXTURES, Lab

pytestmark = pytest.mark.gpu


@pytest.fixture
def watch(tmp_path):
    lab, script = Lab(tmp_path, device="cuda"), FIXTURES / "scripts" / "nccl_waits.py"
    return lambda *cases: lab("watch", "world_size=2", "hang_timeout_s=12", "--", script, *cases)


def test_batches_of_sends_end_and_healthy_waits_are_no_deadlock(watch):
    outcome = watch("batches", "gloo_beside_nccl", "host_comes_later").passed()
    assert [finding["kind"] for finding in outcome.result["findings"] if finding["kind"] != "oversubscribed"] == []
    assert outcome.result["notes"] == [] and int(re.search(r"allocated: (\d+) MiB", outcome.said(0))[1]) < 10
    for rank in read_evidence(RunFolder(outcome.path)).ranks:
        issued, done = ({(each.group, each.seq) for each in rank.journal.all(kind)} for kind in (Issue, Done))
        assert len([group for group, _ in issued if "/" in group]) == 202 and issued == done


def test_a_rank_that_waits_in_a_batch_is_not_blamed(watch):
    assert watch("stall_before_a_batch").first_finding("kind", "ranks") == ("stall", [1])


def test_a_circle_of_streams_is_proved(watch):
    outcome = watch("circle")
    assert "wait for each other" in outcome.first_finding("message")[0], outcome.output
    assert RunFolder(outcome.path).read_ending().reason == "failed"  # not "hung"
