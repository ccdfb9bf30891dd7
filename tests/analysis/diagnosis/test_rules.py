"""Each rule on evidence written by hand."""

import random
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.analysis.diagnosis.coverage import coverage
from ddp_lab.analysis.diagnosis.rules import assess, diagnose
from ddp_lab.core.runs import events
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.journal import Journal
from ddp_lab.core.runs.records import Check, Ending, Exit, Finding, Report, Sighting

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc] Timed out waiting 5000ms"


class Rank(RankEvidence):
    """Has joined the world, and is told what happened next."""

    def __init__(self, rank, joined=True):
        super().__init__(rank, Journal())
        self.now, self.seqs, self.steps = 1000.0 * rank, {}, 0  # every host's clock is different
        self.add(events.Process(self.now, f"host{rank}", 1, True), events.Group("0", None), events.Group("1", [0, 1]))
        if joined:
            self.add(events.Joining(self.now, 4, "host0:1", None), events.Joined(self.now))
        self.idles(0)

    def add(self, *records):
        for record in records:
            self.journal.records.setdefault(type(record), []).append(record)
        return self

    def calls(self, op="all_reduce", shape="8", dtype="float32", argument="", *, group="0", role="", ends=True, at=1.0):
        self.now, seq = self.now + 1, self.seqs.get(group, 0) + 1
        self.seqs[group] = seq
        self.add(
            events.Issue(self.now, group, seq, op, shape, dtype, argument, role, self.steps, f"train.py:{self.rank}")
        )
        return self.add(events.Done(self.now, group, seq, at)) if ends else self

    def waits(self, *arguments, **options):
        """Its training thread is blocked on it, unless it is asynchronous."""
        issue = self.calls(*arguments, **options, ends=False).journal.last(events.Issue)
        return self.idles(20, waits=[] if issue.role == "async" else [(issue.group, issue.seq, False, "host")])

    def on_gpu(self, holds="default stream"):
        waits = [(group, seq, True, holds) for group, seq, *_ in self.journal.heartbeat.waits]
        return self.beats(waits=waits)

    def on_thread(self, name, origin="train.py:7"):
        issues = self.journal.all(events.Issue)
        issues[-1] = issues[-1]._replace(thread=name, origin=origin)
        return self.beats(waits=[])

    def beats(self, **fields):
        self.journal.heartbeat = self.journal.heartbeat._replace(**fields)
        return self

    def idles(self, seconds, **fields):
        self.journal.heartbeat = events.Heartbeat(
            self.now, 0, seconds, self.steps, "forward", False, dict(self.seqs), False
        )
        return self.beats(**{"waits": [], **fields})

    def raises(self, error):
        self.exit = Exit(self.now, 1)
        return self.add(events.Crash(self.now, self.steps, error, "", "train.py:9"))

    def exits(self, code=0, **fields):
        self.exit = Exit(self.now, code, **fields)
        return self

    def trains(self, late_ms=0.0, time_ms=100.0, **fields):
        self.calls(role="gradient", at=40 + late_ms)
        step = events.StepEnd(self.now, self.steps, time_ms, 1, 20, 50, 1, 0, 0, 100, 1, "0", 64, None, None)
        self.steps += 1
        return self.add(step._replace(**fields))

    def weighs(self, checksums, **fields):
        digest = events.Digest(self.now, self.steps - 1, "0", self.seqs["0"], 1, 7, checksums * 8, [0.1], False, None)
        return self.add(events.Layout(7, ["weight"], [], True), digest._replace(**fields))


def job(story, size=4, ending="finished"):
    """`story(rank)` tells each rank what happened to it."""
    ranks = [Rank(rank) for rank in range(size)]
    for rank in ranks:
        story(rank)
    return Evidence(ranks, ending and Ending(0.0, ending))


def said(evidence):
    return [(finding.kind, finding.ranks) for finding in diagnose(evidence)]


HANGS = {
    "a stalled rank": (lambda r: r.idles(20) if r.rank == 2 else r.waits(), [("stall", [2])]),
    "the end of a chain of waits": (
        lambda r: r.idles(20) if r.rank == 1 else r.waits(group="1") if r.rank == 0 else r.waits(),
        [("stall", [1])],
    ),
    "an exit with the collective still queued": (
        lambda r: r.calls(ends=False).exits() if r.rank == 2 else r.waits(),
        [("missing_collective", [2])],
    ),
    "a skipped new_group, and on into a collective": (
        lambda r: r.waits() if r.rank == 2 else r.add(events.NewGroup(r.now, "train.py:5")).idles(20, blocked=True),
        [("collective_mismatch", [2])],
    ),
    "all stalled alike": (lambda r: r.idles(20), [("stall", [])]),
    "all entered": (lambda r: r.waits(), [("transport_stall", [])]),
    "some came out": (lambda r: r.waits() if r.rank == 3 else r.calls().waits(), [("transport_stall", [])]),
    "frozen inside it": (lambda r: setattr(r.waits().journal, "paused", r.rank == 3), [("stall", [3])]),
    "outside new_group": (lambda r: r.idles(20, blocked=r.rank != 1), [("stall", [1])]),
    "a receive posted early": (
        lambda r: r.waits("recv", group="0/0>1", role="async") if r.rank == 1 else r.waits(),
        [("stall", [1])],
    ),
    "a GPU synchronised with a collective open": (
        lambda r: (
            r.exits() if r.rank == 2 else r.waits(role="async").beats(stack=["torch/cuda/__init__.py:1 in synchronize"])
        ),
        [("missing_collective", [2])],
    ),
    "a rank whose journal broke": (lambda r: r.idles(20, broken=True) if r.rank == 2 else r.waits(), [("stall", [])]),
}


@pytest.mark.parametrize(("story", "expected"), HANGS.values(), ids=HANGS)
def test_a_hang_is_an_error_only_once_the_job_was_ended_over_it(story, expected):
    assert said(job(story, ending="hung")) == expected
    findings, is_hopeless = assess(job(story, ending=None))
    assert not is_hopeless and [finding.severity for finding in findings] == ["warning"]


def loses_a_peer(rank, overtaken):
    return rank.waits(role="async").calls("broadcast", ends=overtaken).raises(LOST)


PROVED = {
    "finished early": (lambda r: r.exits() if r.rank == 3 else r.waits(), [("missing_collective", [3])]),
    "finished, and the others lost it": (
        lambda r: r.exits() if r.rank == 3 else r.waits().raises(LOST),
        [("missing_collective", [3])],
    ),
    "finished, and one that lost it got through a later broadcast": (
        lambda r: r.exits() if r.rank == 3 else loses_a_peer(r, overtaken=r.rank == 2),
        [("missing_collective", [3])],
    ),
    "killed inside it, and one that lost it got through a later broadcast": (
        lambda r: r.waits(role="async").exits(-9) if r.rank == 3 else loses_a_peer(r, overtaken=r.rank == 2),
        [("crash", [3])],
    ),
    "killed, by the latest clock": (lambda r: r.exits(-9) if r.rank == 3 else r.waits().raises(LOST), [("crash", [3])]),
    "its host vanished": (lambda r: r.rank == 2 or r.waits().raises(LOST), [("crash", [2])]),
    "its own lost connection": (
        lambda r: r.raises("ConnectionResetError: Connection reset by peer") if r.rank == 2 else r.waits().raises(LOST),
        [("crash", [2])],
    ),
    "the same error everywhere": (lambda r: r.raises("KeyError: 'x'"), [("crash", [])]),
    "the backend refused the call": (
        lambda r: r.waits().raises("RuntimeError: Backend gloo does not support gather_single"),
        [("crash", [])],
    ),
    "the others timed out": (lambda r: r.idles(9) if r.rank == 1 else r.waits().raises(TIMED_OUT), [("stall", [1])]),
    "all timed out": (lambda r: r.waits().raises(TIMED_OUT), [("transport_stall", [])]),
    "NCCL's watchdog": (lambda r: r.idles(9) if r.rank == 1 else r.waits().exits(-signal.SIGABRT), [("stall", [1])]),
    "gloo aborts the rank that was right": (
        lambda r: r.waits(shape="9" if r.rank == 1 else "8").exits(
            -signal.SIGABRT if r.rank == 0 else 1, stopped_at=r.rank or None
        ),
        [("collective_mismatch", [1])],
    ),
    "two against two": (lambda r: r.waits("barrier" if r.rank < 2 else "all_reduce"), [("collective_mismatch", [])]),
    "both receive first": (
        lambda r: r.exits() if r.rank > 1 else r.waits("recv", group=f"0/{1 - r.rank}>{r.rank}"),
        [("collective_mismatch", [])],
    ),
}


@pytest.mark.parametrize(("story", "expected"), PROVED.values(), ids=PROVED)
def test_a_job_that_cannot_go_on(story, expected):
    assert assess(job(story, ending=None))[1]
    assert said(job(story, ending="failed")) == expected


def circle(rank, op="all_reduce"):
    """Rank 0 waits for rank 1 in their own group, and rank 1 for rank 0 in the world."""
    return rank.waits(group="1") if rank.rank == 0 else rank.waits(op)


def leaves(rank):
    return rank.add(events.Left(rank.now, 0, None))


def unequal(rank):
    return rank.waits(dtype="int32" if rank.rank == 1 else "float32")


FATALITIES = {
    "a circle": (circle, "deadlock"),
    "a circle that has only just closed": (lambda r: circle(r).beats(idle_s=0.25), None),
    "a circle through a background thread": (
        lambda r: circle(r).on_thread("saver") if r.rank == 0 else circle(r),
        None,
    ),
    "a circle that a thread may open": (lambda r: circle(r).beats(threads=["saver"] * (r.rank == 0)), None),
    "a thread outside the circle": (lambda r: circle(r).beats(threads=["saver"] * (r.rank == 3)), "deadlock"),
    "a circle, and a late rank": (lambda r: r.idles(20) if r.rank == 3 else circle(r), "deadlock"),
    "a broadcast whose root may be the late one": (
        lambda r: r.idles(20) if r.rank == 3 else circle(r, "broadcast"),
        None,
    ),
    "a circle of streams": (lambda r: circle(r).on_gpu(), "deadlock"),
    "a circle of a stream and a barrier on the GPU": (
        lambda r: circle(r).on_gpu("host" if r.rank else "default stream"),
        "deadlock",
    ),
    "a circle of side streams": (lambda r: circle(r).on_gpu("side stream"), None),
    "a side stream waits for one that has left": (
        lambda r: leaves(r) if r.rank == 3 else r.waits().on_gpu("side stream"),
        "deadlock",
    ),
    "a stream waits, and its host may yet come": (lambda r: circle(r).on_gpu() if r.rank == 0 else circle(r), None),
    "a wait that has ended since the heartbeat": (lambda r: circle(r).add(events.Done(r.now, "1", 1, None)), None),
    "a circle, and a dead rank": (lambda r: r.exits(-9) if r.rank == 3 else circle(r), "deadlock"),
    "waiting for a dead rank": (lambda r: r.exits(-9) if r.rank == 3 else r.waits(), "dead"),
    "waiting for one that left over an exception": (
        lambda r: leaves(r).raises("KeyError") if r.rank == 3 else r.waits(),
        "dead",
    ),
    "waiting for one that has left": (lambda r: leaves(r) if r.rank == 3 else r.waits(), "deadlock"),
    "waiting for one whose thread goes on": (
        lambda r: leaves(r).beats(threads=["saver"]) if r.rank == 3 else r.waits(),
        None,
    ),
    "waiting for one that may join the next world": (
        lambda r: leaves(r) if r.rank == 3 else r.add(events.Joining(r.now, 4, "", None), events.Joined(r.now)).waits(),
        None,
    ),
    "only a thread waits for one that has exited": (
        lambda r: r.exits() if r.rank == 3 else r.waits().on_thread("saver"),
        None,
    ),
    "the waiters have died": (lambda r: r.exits() if r.rank == 3 else r.waits().raises(LOST), "dead"),
    **{
        f"joining a world of {size} after one has exited, blocked={blocked}": (
            lambda r, size=size, blocked=blocked: (
                r.exits() if r.rank == 3 else r.add(events.Joining(r.now, size, "", None)).idles(20, blocked=blocked)
            ),
            fatality,
        )
        for size, blocked, fatality in ((4, True, "deadlock"), (3, True, None), (4, False, None))
    },
    "a mismatch": (unequal, "deadlock"),
    "a mismatch, and a late rank": (lambda r: r.idles(20) if r.rank == 3 else unequal(r), None),
    "a mismatch that the last rank has just entered": (
        lambda r: unequal(r).beats(issued={}) if r.rank == 3 else unequal(r),
        None,
    ),
    "a mismatch that nobody waits for": (lambda r: unequal(r).beats(waits=[]), None),
    "a second mismatch": (lambda r: unequal(r.calls(shape=str(r.rank))).beats(idle_s=1), "deadlock"),
    "a second after a mismatch": (lambda r: r.calls(shape=str(r.rank)).waits().beats(idle_s=1), None),
    "long after a mismatch": (lambda r: r.calls(shape=str(r.rank)).waits(), "deadlock"),
}


@pytest.mark.parametrize(("story", "expected"), FATALITIES.values(), ids=FATALITIES)
def test_only_a_proof_is_a_deadlock(story, expected):
    assert assess(job(story, ending=None))[1] == expected


def test_a_circle_that_a_thread_may_open_is_suspected_with_that_thread():
    (finding,) = diagnose(job(lambda r: circle(r).beats(threads=["saver"] * (r.rank == 0)), ending=None))
    assert (finding.severity, finding.evidence[-1]) == ("warning", "rank 0: also runs saver")


def test_a_deadlock_is_remembered_when_being_stopped_has_changed_the_heartbeats():
    (finding,) = diagnose(job(circle, ending=None))
    evidence = job(lambda r: circle(r).beats(waits=[], idle_s=0).exits(1, stopped_at=r.now), ending="failed")
    evidence.sightings = [Sighting(0.0, finding)]
    assert diagnose(evidence) == [finding]


def two_threads(rank, first, second, origin="train.py:7"):
    for shape, thread in (first, second):
        rank.now -= 0.99
        rank.waits(shape=shape).on_thread(thread, origin if thread else None)
    return rank


RACES = {
    "against the main thread": (lambda r: two_threads(r, *[("1", "a"), ("2", None)][:: 1 if r.rank else -1]), True),
    "two of one pool": (lambda r: two_threads(r, *[("1", "a"), ("2", "b")][:: 1 if r.rank else -1]), True),
    "swapped after the journal": (lambda r: two_threads(r, ("1", "a"), ("2", None)), True),
    "one thread's own mistake": (lambda r: unequal(r.calls()).on_thread("a"), False),
}


@pytest.mark.parametrize(("story", "is_race"), RACES.values(), ids=RACES)
def test_a_race_blames_no_rank(story, is_race):
    (finding,) = diagnose(job(story, ending="hung"))
    expected = ("thread_race", [], "train.py:7") if is_race else (None, [1], "train.py:1")
    assert (finding.cause, finding.ranks, finding.where) == expected


def test_two_threads_in_one_order_are_no_race_while_the_job_runs():
    assert assess(job(lambda r: two_threads(r, ("1", "a"), ("2", None)).beats(idle_s=5), ending=None)) == ([], None)


@pytest.mark.parametrize(
    ("odd", "usual", "is_mismatch"),
    [
        (("all_reduce", "4x6"), ("all_reduce", "6x4"), True),
        (("all_reduce", "8", "int32"), ("all_reduce", "8"), True),
        (("all_reduce", "8", "float32", "max"), ("all_reduce", "8", "float32", "sum"), True),
        (("broadcast", "8", "float32", "root 1"), ("broadcast", "8", "float32", "root 0"), True),
        (("all_to_all_single", "8"), ("all_to_all_single", "12"), True),
        (("all_reduce", "1x8"), ("all_reduce", "8"), False),
        (("broadcast", "2x4"), ("broadcast", "8"), False),
        (("all_to_all_single_uneven", "8"), ("all_to_all_single", "12"), False),
    ],
)
def test_a_mismatch_that_completes_is_reported_and_the_job_runs_on(odd, usual, is_mismatch):
    findings, is_hopeless = assess(job(lambda r: r.calls(*(odd if r.rank == 1 else usual)), ending=None))
    assert [(f.ranks, f.hosts, f.where) for f in findings] == [([1], ["host1"], "train.py:1")] * is_mismatch
    assert not is_hopeless


def test_a_mismatch_points_back_to_where_the_lines_first_differed():
    (finding,) = diagnose(job(lambda r: r.calls().waits("barrier" if r.rank else "all_reduce"), size=2))
    assert finding.evidence[-1].endswith("first paired different lines: train.py:0 with train.py:1")


def test_a_group_that_never_forms():
    def joining(port):
        ranks = [Rank(rank, joined=False).idles(20) for rank in range(4)]
        return [rank.add(events.Joining(0, 4, f"host0:{port(rank.rank)}", None)) for rank in ranks]

    assert said(Evidence(joining(lambda rank: 2 if rank == 2 else 1), Ending(0, "hung"))) == [
        ("rendezvous_failure", [2])
    ]
    ranks = [*joining(lambda _: 1)[:2], Rank(2, joined=False).idles(20), RankEvidence(3)]
    assert said(Evidence(ranks, Ending(0, "hung"))) == [("rendezvous_failure", [2, 3])]


@pytest.mark.parametrize("killed_for_memory", [False, True])
def test_out_of_memory_is_said_only_on_evidence(killed_for_memory):
    (finding,) = diagnose(job(lambda r: r.exits(-9, out_of_memory=killed_for_memory) if r.rank == 1 else r.waits()))
    assert ("memory" in finding.message + finding.advice) == killed_for_memory


def test_ranks_that_say_the_same_are_one_line():
    (finding,) = diagnose(
        job(lambda r: r.idles(20) if r.rank == 40 else r.trains().calls().idles(20, blocked=True), 64, "hung")
    )
    assert (
        finding.ranks == [40] and len(finding.evidence) == 2 and finding.evidence[1].startswith("ranks 0-39, 41-63: ")
    )


def training(steps, late, **fields):
    """Rank 1 is `late(step)` ms late, and then has these fields in its step."""

    def story(rank):
        for step in range(steps):
            late_ms = late(step) if rank.rank == 1 else 0
            rank.trains(late_ms, 100 + late(step), **(fields if late_ms else {}))

    return job(story)


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        (training(20, lambda _: 50), "compute"),
        (training(27, lambda step: 50 * (step > 17)), "compute"),  # under a second, but a third of the job
        (training(28, lambda step: 50 * (step > 18)), None),
        (training(200, lambda step: 50 * (step > 175)), "compute"),
        (training(200, lambda step: 300 * (step > 195)), "compute"),
        (training(200, lambda step: 50 * (step > 190)), None),  # a burst of noise
        (training(20, lambda _: 50, input_ms=51), "input"),
        (training(20, lambda _: 50, between_ms=51), "between_steps"),
        (training(2, lambda _: 50, input_elements=640), "heavier_batch"),
        (training(40, lambda step: 400 * (step % 5 == 2), gc_ms=400), "garbage_collection"),
        (training(40, lambda step: 2000 * (step % 5 == 2), between_ms=2000), None),  # checkpoints
        (training(20, lambda _: 50, cpu_wait_ms=45), None),  # other processes had its core
        (training(2, lambda _: 50, input_elements=100), None),
        (training(20, lambda _: 5), None),
        (training(20, lambda step: 50 * (step > 14), input_elements=640), None),  # a few long batches by chance
        (training(20, lambda _: 50, input_elements=96), "heavier_batch"),
        (training(8, lambda _: 1000, input_elements=96), "compute"),  # half as much again is not ten times the work
        (training(20, lambda _: 1000, input_elements=96), "compute"),
        (training(8, lambda step: 300 * (step not in (0, 5))), "compute"),  # noise hid one step
        (training(8, lambda step: 300 * (step not in (0, 1, 5))), None),
    ],
)
def test_a_straggler_and_its_cause(evidence, cause):
    assert [(finding.ranks, finding.cause) for finding in diagnose(evidence)] == [([1], cause)] * bool(cause)


def test_a_heavier_batch_shows_on_a_host_where_every_rank_waits_for_a_core():
    def story(rank):
        for _ in range(3):
            rank.trains(50 * (rank.rank == 1), 150, cpu_wait_ms=60, input_elements=640 if rank.rank == 1 else 64)

    assert said(job(story)) == [("straggler", [1])]


def test_a_rank_that_is_as_late_with_a_light_batch_is_slow():
    def story(rank):
        for step in range(16):
            rank.trains(50 * (rank.rank == 1), 150, input_elements=256 if rank.rank == 1 and step % 2 else 64)

    (finding,) = diagnose(job(story))
    assert (finding.ranks, finding.cause) == ([1], "compute") and "same amount" not in finding.message


def test_a_straggler_costs_the_time_that_the_others_waited():
    assert "50 ms each time, 1 s or 33% of" in diagnose(training(20, lambda _: 50))[0].message


@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(8, 60))
def test_random_delays_single_nobody_out(seed, size, steps):
    dice = random.Random(seed)
    assert said(job(lambda r: [r.trains(dice.expovariate(1 / 10)) for _ in range(steps)], size)) == []


@pytest.mark.parametrize(
    ("story", "size", "expected"),
    [
        (lambda r: r.trains().weighs("b" if r.rank == 2 else "a"), 4, [([2], None)]),
        (lambda r: r.trains().weighs("ab"[r.rank]), 2, [([], None)]),
        (lambda r: r.trains().weighs("abcd"[r.rank], reduced=0), 4, [([], "no_gradient_sync")]),
        (lambda r: r.trains().weighs("ab"[r.rank == 0], step=r.rank == 0), 3, [([0], "skipped_update")]),
        (lambda r: r.trains().weighs("ab"[r.rank == 0], step=r.rank == 0, joining=True), 3, []),
        (lambda r: r.trains().weighs("abcd"[r.rank]).trains().weighs("e"), 4, []),
    ],
)
def test_divergence(story, size, expected):
    assert [(finding.ranks, finding.cause) for finding in diagnose(job(story, size))] == expected


@pytest.mark.parametrize(
    ("cause", "size", "blamed"),
    [("learning_rate", 4, [1]), ("skipped_update", 4, [1]), ("learning_rate", 2, []), ("skipped_update", 2, [])],
)
def test_the_other_shards_tell_which_of_two_replicas_went_astray(cause, size, blamed):
    def story(rank):
        group, is_odd = "1" if rank.rank < 2 else "2", rank.rank == 1
        rank.add(events.Group("2", [2, 3])).trains()
        amended(rank.calls(group=group, role="gradient"), step=int(not is_odd or cause != "skipped_update"))
        rates = [0.2 if is_odd and cause == "learning_rate" else 0.1]
        rank.weighs("ab"[is_odd], group=group, learning_rates=rates)

    assert [(finding.cause, finding.ranks) for finding in diagnose(job(story, size))] == [(cause, blamed)]


def outside_the_shards(rank, *checksums):
    """An optimizer has a parameter that FSDP does not look after."""
    rank.add(events.Layout(7, ["weight"], ["weight"], False))
    for step, checksum in enumerate(checksums, start=-1):
        rank.add(events.Digest(rank.now, step, "0", 0, step + 1, 7, checksum * 8, [], False, None))
        amended(rank.trains(), framework="fsdp")


def test_parameters_outside_the_shards_get_fsdps_advice():
    (finding,) = diagnose(job(lambda r: outside_the_shards(r, "a", "abcd"[r.rank])))
    assert finding.cause == "no_bucket" and finding.advice.startswith("Shard the whole model too")


@pytest.mark.parametrize(("checksums", "is_checked"), [("abc", True), ("aaa", False)])
def test_copies_that_never_change_are_no_check_of_the_replicas(checksums, is_checked):
    assert ("replicas" in coverage(job(lambda r: outside_the_shards(r, *checksums))).checked) == is_checked


def overflow(rank, source, backward=0):
    return rank.add(events.NonFinite(rank.now, rank.steps, backward, source, ["weight"], None))


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        (lambda r: overflow(overflow(r, "gradient", backward=r.rank != 2), "weights").trains(), [("non_finite", [2])]),
        (lambda r: overflow(overflow(r, "loss"), "weights").trains(), [("non_finite", [])]),
        (lambda r: [(overflow(r, "loss") if r.rank == 3 else r).trains() for _ in range(4)], [("non_finite", [3])]),
        (
            lambda r: [(overflow(r, "loss") if r.rank == 3 else r).trains(stage=r.rank) for _ in range(4)],
            [("non_finite", [])],
        ),
        (lambda r: [overflow(r, "gradient").trains() for _ in range(9)], []),
        (lambda r: overflow(r, "loss").trains().trains().trains(), []),
    ],
)
def test_non_finite(story, expected):
    assert said(job(story)) == expected


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (lambda rank, step: 100 * min(rank, 2) + step, [("duplicate_data", [2, 3])]),
        (lambda rank, step: step, [("duplicate_data", [])]),
        (lambda rank, step: 1, []),
        (lambda rank, step: random.Random(100 * rank + step).randrange(5), []),
    ],
)
def test_duplicate_batches(batch, expected):
    assert said(job(lambda r: [r.trains(input_hash=batch(r.rank, step)) for step in range(40)])) == expected


@pytest.mark.parametrize(("counts", "is_redundant"), [([4] * 5, True), ([4, 1, 1, 1], False)])
def test_redundant_sync(counts, is_redundant):
    assert (
        said(job(lambda r: [r.trains(reductions=count) for count in counts])) == [("redundant_sync", [])] * is_redundant
    )


def test_a_failed_gradient_check_is_a_finding_unless_the_replicas_had_parted():
    evidence = job(lambda r: setattr(r.trains(), "report", Report(checks=[Check("gradient_matches", False, "", 1)])))
    assert said(evidence) == [("wrong_gradient", [])]
    for rank in evidence.ranks:
        rank.weighs("ab"[rank.rank == 1])
    assert said(evidence) == [("replica_divergence", [1])]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda rank: {"cpu_affinity": [0, 1], "cores": 2}, "4 ranks with 4 threads share 2 cores"),
        (lambda rank: {"cpu_affinity": list(range(64)), "cores": 3}, "share 3 cores"),
        (lambda rank: {"cpu_affinity": [rank], "cores": 1, "device_id": str(rank % 2)}, "4 ranks share 2 GPUs"),
        (lambda rank: {"cpu_affinity": [rank], "cores": 1, "device_id": str(rank)}, None),
    ],
)
def test_oversubscribed(env, message):
    findings = diagnose(job(lambda r: r.env.update(host="one", threads=1, **env(r.rank))))
    assert [message in finding.message for finding in findings] == [True] * bool(message)


def test_what_was_seen_live_stands_in_only_for_evidence_that_is_gone():
    evidence = job(lambda r: (setattr(r, "steps", 500), r.trains()))
    evidence.sightings = [Sighting(0.0, Finding("collective_mismatch", "error", "early", ranks=[3], step=7))]
    assert said(evidence) == []
    evidence.ranks[0].journal.whole = False
    assert said(evidence) == [("collective_mismatch", [3])]


@pytest.mark.parametrize("idle_s", [0, 600])
def test_a_time_limit_blames_no_rank_but_recalls_a_hang(idle_s):
    evidence = job(lambda rank: rank.idles(idle_s).exits(-signal.SIGTERM))
    evidence.ending = Ending(0.0, "failed", scheduler="It reached its time limit.")
    evidence.sightings = [Sighting(0.0, Finding("stall", "warning", "Suspected: Rank 2 stopped."))]
    (finding,) = diagnose(evidence)
    assert (finding.cause, finding.ranks, finding.message) == ("scheduler", [], "It reached its time limit.")
    assert finding.evidence == ["Suspected: Rank 2 stopped."] * bool(idle_s)


def amended(rank, **fields):
    """Its last collective."""
    issues = rank.journal.all(events.Issue)
    issues[-1] = issues[-1]._replace(**fields)
    return rank


def gathers(rank, modules, group="0"):
    """A capital letter is that module's backward pass. All modules have one size."""
    for name in modules:
        fields = {"framework": "fsdp", "module": f"`{name.lower()}`", "backward": name.isupper(), "where": "net.py:1"}
        amended(rank.calls("all_gather_into_tensor", role="parameters", group=group), **fields)
    return rank


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        ("acC", "abc", "Rank 1 skipped `b`"),
        ("abB", "abc", "Rank 1 skipped `c`"),
        ("abc", "acC", "Rank 1 ran `b`"),
        ("abcacab", "abcabca", "Rank 1 skipped `b`"),
        ("abB", "aba", "Rank 1 ran fewer forward passes"),
        ("aba", "abB", "Rank 1 ran more forward passes"),
        ("ac", "ab", "Rank 1 was in the FSDP all_gather of the parameters of `c`"),
    ],
)
def test_ranks_at_different_modules_are_told_so(odd, usual, words):
    (finding,) = diagnose(job(lambda r: gathers(r, odd if r.rank == 1 else usual)))
    assert finding.ranks == [1] and finding.message.startswith(words) and "Pad" not in finding.advice


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    "fields", [{}, {"role": "dtensor", "framework": "dtensor"}, {"role": "parameters", "module": "`b`"}]
)
def test_a_call_of_one_rank_between_steps_is_no_skipped_module(fields, size):
    def story(rank):
        gathers(rank, "abBA").steps += 1
        if rank.rank == 1:
            amended(rank.calls(), where="save.py:7", **{"framework": "fsdp"} | fields)
        else:
            gathers(rank, "a")

    (finding,) = diagnose(job(story, size))
    assert finding.message.startswith("Rank 1 called") and finding.where == "save.py:7"
    assert "if rank == 0" in finding.advice


@pytest.mark.parametrize(("usual", "words"), [("prefetched", "Rank 1 called"), ("gathered", "Rank 0 skipped `c`")])
def test_a_rank_that_does_as_in_the_step_before_has_skipped_nothing(usual, words):
    def story(rank):
        amended(gathers(rank, "a" if usual == "prefetched" else "ac").calls(role="gradient"), where=None).steps += 1
        gathers(rank, "ac") if rank.rank else amended(gathers(rank, "a").calls(role="gradient"), where=None)

    assert diagnose(job(story, size=2))[0].message.startswith(words)


@pytest.mark.parametrize("usual", [{"group": "1", "role": "gradient"}, {"op": "recv", "group": "0/1>0"}])
def test_a_circle_points_at_the_call_that_is_no_part_of_the_training(usual):
    def story(rank):
        rank.trains(stage=None if "role" in usual else rank.rank)
        rank.waits("barrier") if rank.rank else rank.waits(**usual)

    (finding,) = diagnose(job(story, size=2, ending="hung"))
    assert finding.where == "train.py:1" and finding.advice.startswith("If only some ranks reach the barrier")


@pytest.mark.parametrize(("beside", "blamed"), [("abc", [1]), ("acb", [0]), ("xyz", []), ("a", [])])
def test_the_group_beside_a_pair_gives_it_a_majority(beside, blamed):
    def story(rank):
        rank.add(events.Group("2", [2, 3]))
        gathers(rank, ("abc", "acb", beside, beside)[rank.rank], group="1" if rank.rank < 2 else "2")

    assert said(job(story)) == [("collective_mismatch", blamed)]


@pytest.mark.parametrize("is_same_call", [True, False])
def test_advice_on_a_dtype_is_for_ranks_at_the_same_call(is_same_call):
    def story(rank):
        inner = "loop.py:9 in log" if rank.rank == 1 and not is_same_call else "loop.py:5 in fit"
        rank.add(events.Callers(rank.rank, ["train.py:3 in main", inner]))
        amended(rank.calls(dtype="int64" if rank.rank == 1 else "float32"), where="train.py:3", callers=rank.rank)

    (finding,) = diagnose(job(story))
    parting = ["  rank 1: loop.py:9 in log", "  the others: loop.py:5 in fit"]
    assert ("explicit dtype" in finding.advice, finding.evidence[-2:] != parting) == (is_same_call, is_same_call)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("RuntimeError: Expected to mark a variable ready only once. This error is caused", "use_reentrant=False"),
        ("RuntimeError: aten.mm.default got mixed torch.Tensor and DTensor, need to convert", "outside the forward"),
        ("RuntimeError: Function MulBackward0 returned an invalid gradient at index 0 - got [0] but", "outside the"),
        ("RuntimeError: 0 != 1 Cannot reduce scatter gradients whose size is not same as the params", "outside the"),
        ("RuntimeError: ProcessGroupGloo::allgather: invalid output tensor list at index 0", "Mend the error"),
    ],
)
def test_a_known_error_gets_its_cure(error, advice):
    (finding,) = diagnose(job(lambda r: r.waits().raises(error), ending="failed"))
    assert finding.kind == "crash" and advice in finding.advice


@pytest.mark.parametrize(("later_norms", "expected"), [("aa", []), ("ab", [("replica_divergence", [])])])
def test_a_presumed_replica_that_began_unequal_is_a_shard(later_norms, expected):
    def story(rank):
        rank.add(events.Layout(7, ["norm", "expert"], [], True, "dtensor", ["norm", "expert"]))
        for step, norms in ((-1, "aa"), (0, later_norms)):
            sums = norms[rank.rank] * 8 + str(rank.rank) * 8
            rank.add(events.Digest(rank.now, step, "0", 0, step + 1, 7, sums, [], False, None))

    assert said(job(story, size=2)) == expected


@pytest.mark.parametrize(
    ("shape", "steps", "are_shards"), [("4x8", range(4), True), ("1", range(4), False), ("4x8", [0], False)]
)
def test_no_replicas_are_presumed_where_the_script_exchanges_activations(shape, steps, are_shards):
    def story(rank):
        rank.add(events.Layout(7, ["weight"], [], True, "dtensor", ["weight"]))
        rank.add(events.Digest(rank.now, -1, "0", 0, 0, 7, "a" * 8, [], False, None))
        for step in range(4):
            (rank.calls(shape=shape) if step in steps else rank).trains()
            rank.add(events.Digest(rank.now, step, "0", 0, step + 1, 7, str(rank.rank) * 8, [], False, None))

    evidence = job(story, size=2)
    assert said(evidence) == [("replica_divergence", [])] * (not are_shards)
    assert ("replicas" in coverage(evidence).not_checked) == are_shards


@pytest.mark.parametrize(("op", "expected"), [("all_to_all_single", []), ("all_reduce", [("duplicate_data", [0, 1])])])
def test_ranks_that_divide_a_sequence_share_their_batch(op, expected):
    def story(rank):
        for step in range(5):
            (rank.calls(op, group="1") if rank.rank < 2 else rank).trains(input_hash=100 * max(rank.rank, 1) + step)

    assert said(job(story)) == expected
    assert ("duplicate_data" in coverage(job(story)).checked) == bool(expected)  # they may be experts' ranks


def test_all_to_alls_of_all_ranks_excuse_no_duplicates():
    evidence = job(lambda r: [r.calls("all_to_all_single").trains(input_hash=step + 1) for step in range(5)])
    assert said(evidence) == [("duplicate_data", [])]


def test_a_straggler_whose_data_was_not_seen_is_not_said_to_have_as_much():
    def story(rank):
        for _ in range(8):
            rank.trains(waited_ms=5 if rank.rank == 1 else 55, input_elements=0)

    (finding,) = diagnose(job(story))
    assert (finding.ranks, finding.cause) == ([1], "compute") and "50 ms each time" in finding.message
    assert "data" not in finding.message and "elements" not in str(finding.evidence)


@pytest.mark.parametrize(("own_ms", "expected"), [(100, [("straggler", [1])]), (350, [])])
def test_under_sharding_only_a_longer_wait_for_a_core_excuses_a_rank(own_ms, expected):
    def story(rank):
        waited_ms, busy_cpu_wait_ms = (150, own_ms) if rank.rank == 1 else (450, 100)
        for _ in range(8):
            rank.trains(0, 600, waited_ms=waited_ms, cpu_wait_ms=380, busy_cpu_wait_ms=busy_cpu_wait_ms)

    assert said(job(story)) == expected


def test_a_rank_that_is_late_because_it_waited_is_no_straggler():
    def story(rank):
        for _ in range(8):
            rank.trains(50 * (rank.rank < 2), 150, waited_ms=5 if rank.rank == 1 else 55)

    assert said(job(story)) == [("straggler", [1])]


def test_a_straggler_is_named_though_the_others_waits_were_not_measured():
    def story(rank):
        for _ in range(8):
            rank.trains(300 * (rank.rank == 1), 370, waited_ms=25)

    assert said(job(story)) == [("straggler", [1])]


def test_only_what_had_evidence_counts_as_checked():
    def story(rank, steps):
        for step in range(steps):
            rank.trains(input_hash=100 * rank.rank + step, where="train.py:4").weighs("a")

    assert coverage(job(lambda r: story(r, 4))).not_checked == {}
    assert set(coverage(job(lambda r: story(r, 2))).not_checked) == {"duplicate_data", "stragglers"}
    assert coverage(job(lambda r: story(r, 4), size=1)).checked == ["non_finite"]
    unread = job(lambda r: amended(r.trains(), role=""))
    assert coverage(unread).not_checked["non_finite"] == "no loss or gradient was seen"
    assert coverage(job(lambda r: r.calls())).checked == ["collectives"]
    broken = coverage(job(lambda r: r.idles(0, broken=r.rank == 2)))
    assert str(broken).startswith("checked: nothing; not checked: ") and "rank 2 (not recorded in full)" in str(broken)
