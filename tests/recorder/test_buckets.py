"""The short path for a bucket that DDP's own reducer has sent before."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.core.runs.events import Done, Issue, NonFinite
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.recorder.finiteness import exponents_of
from harness import WARM

SCRIPT = """
import threading, torch, torch.distributed as dist
dist.init_process_group("gloo")
other = dist.new_group()
plain, hooked = (torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300, bias=False)) for _ in range(2))

def through_two_groups(_state, bucket):
    dist.all_reduce(bucket.buffer(), group=other)
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

hooked.register_comm_hook(None, through_two_groups)
for turn in range(5):
    if (turn, dist.get_rank()) == (4, 1):
        plain.module.weight.register_hook(lambda gradient: gradient * float("inf"))
    for model in (plain, hooked):
        loss = model(torch.ones(1, 300)).sum()
        if turn == 2:
            loss.backward()
        else:
            loss.backward()

def aside():
    dist.all_reduce(torch.ones(3), dist.ReduceOp.MAX, group=other)

def aside_on_a_thread(_gradient):
    (thread := threading.Thread(target=aside)).start()
    thread.join()

loss = hooked(torch.ones(1, 300)).sum()
loss.register_hook(aside_on_a_thread)
loss.backward()

class Busy(torch.nn.Linear):
    def named_buffers(self, *args, **kwargs):  # which DDP's constructor calls
        aside_on_a_thread(None)
        return super().named_buffers(*args, **kwargs)

torch.nn.parallel.DistributedDataParallel(Busy(2, 2))
"""


@given(
    st.integers(2**16 + 1, 2**18), st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from(["nan", "-inf"])
)
def test_the_sample_follows_the_tensor(size, dtype, bad):
    tensor = torch.full((size,), -1e30, dtype=dtype)
    exponents = exponents_of(tensor)
    assert 200 < len(exponents) < 300 and not {0x7F, 0xFF} & set(exponents)
    tensor[size // 2 :] = float(bad)
    assert {0x7F, 0xFF} & set(exponents)


def test_a_known_bucket_is_still_looked_at_and_a_hooks_groups_stay_apart(lab, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    healthy, poisoned = read_evidence(RunFolder(lab("watch", *WARM, "--", tmp_path / "train.py").path)).ranks
    assert [(event.source, event.backward) for event in poisoned.journal.all(NonFinite)] == [("gradient", 8)]
    assert healthy.journal.all(NonFinite) == []
    gradients = [issue for issue in healthy.journal.all(Issue) if issue.role == "gradient"]
    assert [(issue.group, issue.shape) for issue in gradients] == [(group, "90000") for group in "010" * 5 + "10"]
    assert [issue.where.rpartition(":")[2] for issue in gradients[:15:3]] == ["20", "20", "18", "20", "20"]
    assert {(issue.group, issue.seq) for issue in gradients} <= {done[1:3] for done in healthy.journal.all(Done)}
    asides = [issue for issue in healthy.journal.all(Issue) if issue.shape == "3"]  # in backward, then inside DDP
    assert len(asides) > 1 and healthy.journal.all(Issue)[-1].role == "ddp"
    assert {(aside.argument, aside.role, aside.where.rpartition(":")[2]) for aside in asides} == {("max", "", "23")}
