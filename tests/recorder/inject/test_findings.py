"""A real script for each kind of finding. The rules' finer points are in tests/diagnosis."""

import json

import pytest

from harness import FIXTURES, WARM, call

FAULTY = FIXTURES / "scripts" / "faulty.py"


@pytest.fixture(scope="module")
def pausing(module_lab):
    """A job that mostly waits, so it runs beside the cases below."""
    process, outcome = module_lab.start("watch", "--", FAULTY, "pause")
    with process:
        yield process, outcome
        process.terminate()


def line_of(marker):
    lines = FAULTY.read_text().splitlines()
    return f"faulty.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {marker}'))}"


@pytest.mark.parametrize(
    ("flaw", "expected", "marker", "mention"),
    [
        ("absent", ("rendezvous_failure", [1], None, None), None, "did not arrive"),
        ("exception", ("crash", [1], 2, "exception"), "exception", "KeyError: 'label'"),
        ("segfault", ("crash", [1], 2, "signal"), "segfault", "SIGSEGV"),
        ("fewer_batches", ("missing_collective", [2], 9, None), "backward", "join()"),
        ("gather", ("collective_mismatch", [2], 12, None), "gather", "float32[3, 5]"),
        ("circle", ("collective_mismatch", [], 2, None), None, "wait for each other"),
        ("skips", ("collective_mismatch", [1], 3, None), "skips", "skipped its backward"),
        ("unused", ("unused_parameters", [1], 3, None), "backward", "extra.weight, extra.bias"),
        ("nan_gradient", ("non_finite", [2], 4, None), "backward", "in its gradient"),
        ("learning_rate", ("replica_divergence", [0], 5, "learning_rate"), None, "0.005"),
        ("unfrozen", ("replica_divergence", [], 5, "no_bucket"), None, "trunk.weight, trunk.bias)"),
        ("no_ddp", ("replica_divergence", [], 0, "no_bucket"), None, "6 of 6"),
        ("by_hand", ("replica_divergence", [2], 0, "unequal_start"), None, "1 of 6"),
        ("replaced", ("unused_parameters", [], 0, None), "backward", "head.weight (replaced after wrapping)"),
        ("guard", ("non_finite", [1], 4, None), "guard", "all-reduced value"),
        ("gc", ("straggler", [1], 1, "garbage_collection"), None, "gc.freeze()"),
    ],
)
@pytest.mark.usefixtures("pausing")
def test_the_first_finding(lab, flaw, expected, marker, mention):
    launcher = () if flaw == "exception" else WARM  # one meets the interpreter's own handling of an exception
    # No hang_timeout_s: each deadlock here is proved.
    outcome = lab("watch", *launcher, "world_size=3", "--", FAULTY, flaw)
    first, *others = outcome.result["findings"]
    assert (first["kind"], first["ranks"], first["step"], first["cause"]) == expected, outcome.output
    assert mention in json.dumps(first)
    assert marker is None or first["where"].endswith(line_of(marker))
    assert len(first["hosts"]) == bool(first["ranks"])
    assert [other["kind"] for other in others if other["severity"] == "error"] == ["crash"] * (flaw == "guard")
    assert outcome.code == (first["severity"] == "error")
    code, output = call("diagnose", outcome.path, "--format", "json")
    assert (code, json.loads(output)["findings"]) == (outcome.code, outcome.result["findings"])


@pytest.mark.parametrize(
    ("flaws", "expected"),
    [
        ("no_sampler no_no_sync", [("duplicate_data", "same_batches"), ("redundant_sync", None)]),
        ("same_order", [("duplicate_data", "same_order")]),
    ],
)
def test_warnings_fail_no_job(lab, flaws, expected):
    findings = lab("watch", *WARM, "--", FAULTY, *flaws.split()).passed().result["findings"]
    assert [(f["kind"], f["cause"]) for f in findings if f["kind"] != "oversubscribed"] == expected


def test_a_rank_that_is_stuck_with_the_gil_still_gives_its_line(lab):
    first = lab("watch", *WARM, "hang_timeout_s=4", "--", FAULTY, "gil").result["findings"][0]
    assert (first["kind"], first["ranks"], first["step"]) == ("stall", [1], 2)
    assert first["where"].endswith(line_of("gil"))


def test_a_skipped_new_group_blames_the_rank_that_skipped_it(lab):
    first = lab("watch", *WARM, "world_size=3", "hang_timeout_s=2", "--", FAULTY, "new_group").result["findings"][0]
    assert (first["kind"], first["ranks"]) == ("collective_mismatch", [2])
    assert first["where"].endswith(line_of("new_group"))


def test_the_groups_own_timeout_does_not_blame_the_ranks_that_waited(lab):
    first = lab("watch", *WARM, "timeout_s=3", "--", FAULTY, "pause").result["findings"][0]
    assert (first["kind"], first["severity"], first["ranks"]) == ("stall", "error", [0])


def test_a_long_pause_is_only_suspected_and_the_job_passes(pausing):
    process, outcome = pausing
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    assert f"{line_of('pause')}." in output.partition("Suspected: Rank 0 stopped making progress at step 2")[2]
    assert [f for f in outcome.result["findings"] if f["kind"] != "oversubscribed"] == []
