"""The recorder's reading of torch's operators and works. NCCL's works are emulated, after torch 2.16's source."""

import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ddp_lab.analysis.diagnosis.rules import diagnose
from ddp_lab.core.runs.events import Done, Group, Heartbeat, Issue, Process
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.journal import JournalFiles, JournalWriter, read_journal
from ddp_lab.core.runs.records import Ending
from ddp_lab.distributed import torch_private
from ddp_lab.recorder.blocking import Blocking
from ddp_lab.recorder.collectives import Collectives, Purpose
from ddp_lab.recorder.device import Device
from ddp_lab.recorder.observer import Observer
from ddp_lab.recorder.operators import OPERATORS, Signature
from ddp_lab.recorder.parallelism import Adapter

SUCCESS, TIMEOUT = 0, 1
GATHER = ("output_tensor", "input_tensor", "process_group", "root_rank", "async_op")


class StandIn(dist.Work):
    """What a send or receive returns inside a batch. It holds its tensor, and has no future of either kind."""

    def __init__(self, tensor):
        super().__init__()
        self.tensor = tensor

    def is_completed(self):
        return True

    def get_future(self):
        raise RuntimeError("Work::getFuture not implemented.")

    def get_future_result(self):
        raise RuntimeError("Work::getFutureResult not implemented.")


class NcclWork(dist.Work):
    """Its ordinary future succeeds from the start, whatever becomes of the collective."""

    def __init__(self):
        super().__init__()
        self.verdict = torch.futures.Future()

    def is_completed(self):
        return self.verdict.done()

    def get_future(self):
        future = torch.futures.Future()
        future.set_result([])
        return future

    def get_future_result(self):
        return self.verdict


class Group0:
    group_name = "0"

    def rank(self):
        return 0


class Rank:
    def __init__(self, folder, rank=0):
        self.writer, self.group = JournalWriter(JournalFiles(folder, rank, 1)), Group0()
        self.writer.fact(Process(0.0, "host", 1, True))
        self.collectives = Collectives(SimpleNamespace(journal=self.writer, progress=0, step=0), Device())

    def calls(self, operator, names, *arguments, on_gpu=True, work=None):
        signature, arguments = Signature(operator, names), list(arguments)
        arguments.insert(names.index("process_group"), self.group)
        form = self.collectives.describe(
            signature, arguments, signature.tensors_in(arguments), on_gpu, None, None, None
        )
        self.collectives.issued(self.collectives.issuing(form), work)

    def sends(self, tensor, work):
        self.calls("send", ("tensors", "process_group", "dst", "tag"), [tensor], 1, 0, work=work)

    def reduces(self, work, **options):
        self.calls("allreduce_", ("tensors", "process_group"), [torch.ones(2)], work=work, **options)

    def journal(self):
        self.collectives.poll()
        self.writer.flush()
        return read_journal(self.writer.files, [0], 2**30)

    def waits(self):
        """As the second of two heartbeats at one line sees them."""
        blocking, heartbeat = Blocking(self.collectives), Heartbeat(0, 0, 1, 0, "", False, {}, False)
        first, second = (blocking.describe(heartbeat, False).waits for _ in range(2))
        assert first == []
        return second


@pytest.fixture(autouse=True)
def two_ranks(monkeypatch):
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda _group: [0, 1])
    monkeypatch.setattr(dist, "get_backend_config", lambda _group: "cuda:nccl")


def test_every_operator_of_this_torch_is_known():
    assert {name for name, _ in torch_private.collective_operators()} - OPERATORS.keys() == set()


@pytest.mark.parametrize(
    ("operator", "sizes", "kinds"),
    [
        ("gather_into_tensor_", (4, 4), []),
        ("gather_into_tensor_", (4, 5), ["collective_mismatch"]),
        ("of_a_later_torch_", (4, 5), []),
    ],
)
def test_only_the_root_of_a_gather_has_an_output_and_an_unknown_operator_is_not_judged(
    tmp_path, operator, sizes, kinds
):
    ranks = [Rank(tmp_path, rank) for rank in range(2)]
    for rank, output, size in zip(ranks, (torch.ones(8), torch.ones(0)), sizes, strict=True):
        rank.calls(operator, GATHER, output, torch.ones(size), 0, False)
    if operator not in OPERATORS:  # nor may it shift the count of the group's collectives
        ranks[0].calls(operator, GATHER, None, None, 0, False)
    for rank in ranks:
        rank.reduces(None)
    evidence = Evidence(
        [RankEvidence(number, rank.journal()) for number, rank in enumerate(ranks)], Ending(0, "finished")
    )
    assert [finding.kind for finding in diagnose(evidence)] == kinds


@pytest.mark.parametrize("is_seen_as_a_batch", [True, False], ids=["begun in Python", "begun in C++"])
def test_a_batch_of_sends_ends_and_keeps_no_buffer(tmp_path, is_seen_as_a_batch):
    rank, buffers = Rank(tmp_path), []
    for _ in range(20):
        tensor, work = torch.ones(2), NcclWork()
        buffers.append(weakref.ref(tensor))
        if is_seen_as_a_batch:
            rank.collectives.batch_begins()
        rank.sends(tensor, StandIn(tensor))
        if is_seen_as_a_batch:
            rank.collectives.batch_ended(work)
            assert len(rank.journal().all(Done)) == len(buffers) - 1
        work.verdict.set_result(SUCCESS)
        del tensor
        assert buffers[-1]() is None
    assert len(rank.journal().all(Done)) == 20 and rank.collectives.open_calls() == []


@pytest.mark.parametrize("is_awaited", [False, True])
@pytest.mark.parametrize("verdict", [SUCCESS, TIMEOUT])
def test_a_collective_that_timed_out_is_not_recorded_as_done(tmp_path, verdict, is_awaited):
    rank, work = Rank(tmp_path), NcclWork()
    rank.reduces(work)
    work.verdict.set_result(verdict)
    if is_awaited:
        rank.collectives.waited(work)
    assert len(rank.journal().all(Done)) == (verdict == SUCCESS)


def test_a_stream_waits_for_an_asynchronous_collective_only_after_its_wait(tmp_path, monkeypatch):
    rank, work = Rank(tmp_path), NcclWork()
    rank.reduces(work)
    assert rank.waits() == []
    monkeypatch.setattr("ddp_lab.distributed.instant.Instant.has_passed", lambda _self: False)
    rank.collectives.waited(work)
    assert rank.waits() == [("0", 1, True, "default stream")]


def test_a_wait_that_an_exception_cut_short_holds_no_thread(tmp_path):
    rank, work = Rank(tmp_path), NcclWork()
    rank.reduces(work, on_gpu=False)
    rank.collectives.awaited[threading.get_ident()] = work
    assert rank.collectives.held_threads() and rank.waits() == []


@pytest.mark.parametrize(("config", "names"), [("cpu:gloo,cuda:nccl", ["0", "0@gpu"]), ("cpu:gloo,cuda:gloo", ["0"])])
def test_each_backend_of_a_group_has_its_own_order(tmp_path, monkeypatch, config, names):
    """dcp.async_save may then use the default group's gloo while the training uses its NCCL."""
    monkeypatch.setattr(dist, "get_backend_config", lambda _group: config)
    rank = Rank(tmp_path)
    rank.reduces(None, on_gpu=False)
    rank.reduces(None, on_gpu=True)
    assert [group.name for group in rank.journal().all(Group)] == names
    assert [issue.seq for issue in rank.journal().all(Issue)] == [1, 3 - len(names)]


def test_a_modules_repeated_collective_shows_whatever_has_changed(tmp_path):
    rank, adapter, forms = Rank(tmp_path), Adapter(), {}
    observer = Observer(SimpleNamespace(journal=rank.writer, progress=0, step=0))
    observer.adapters.append(adapter)
    signature = Signature("_allgather_base_", ("output", "input", "process_group"))

    def gather(where="a.py:1", backward=False, size=2, dtype=torch.float32):
        adapter.enter(Purpose("parameters", "fsdp", "`layer`", backward, where, forms=forms))
        observer.collective_begins(signature, [None, torch.ones(size, dtype=dtype), rank.group])

    for changes in ({}, {}, {"where": "a.py:2"}, {"backward": True}, {"size": 3}, {"dtype": torch.bfloat16}):
        gather(**changes)
    try:
        raise ValueError("a bad batch")
    except ValueError:
        gather()
    gather()
    first, *later = (issue._replace(time=0, seq=0) for issue in rank.journal().all(Issue))
    changed = [[name for name in Issue._fields if getattr(issue, name) != getattr(first, name)] for issue in later]
    assert changed == [[], ["where"], ["backward"], ["shape"], ["dtype"], ["handling"], []]
    assert len(forms) == 5
    for operator in ("allreduce_", "unheard_of_"):  # as from a hook of the script's
        observer.collective_begins(Signature(operator, ("tensors", "process_group")), [[torch.ones(2)], rank.group])
    assert len(forms) == 5
