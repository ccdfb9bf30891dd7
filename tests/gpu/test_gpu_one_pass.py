import copy

import pytest
import torch

from ddp_lab.workloads.sft.fast.one_pass import AdamW

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "anywhere in a bucket"])
def test_the_update_the_norm_and_the_rounded_weights_are_torchs(offset):
    torch.manual_seed(0)
    shapes = (4, 4), (100, 48), (2048, 3), (3, 5), (48,)
    ours = [torch.nn.Parameter(torch.randn(shape, device="cuda")) for shape in shapes]
    theirs = copy.deepcopy(ours)
    optimizer, reference = AdamW(ours, 0.01, ours[:4], torch.bfloat16), torch.optim.AdamW(theirs, 0.01, fused=True)
    for step in range(20):
        for index, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            gradient = (torch.randn(own.numel() + offset, device="cuda") * 10.0 ** (-2 * index))[offset:].view_as(own)
            own.grad, other.grad = (None, None) if step % 7 == index else (gradient, gradient.clone())
        optimizer.step()
        reference.step()
        norm = torch.nn.utils.get_total_norm([p.grad for p in theirs if p.grad is not None])
        torch.testing.assert_close(optimizer.gradient_norm, norm, rtol=1e-5, atol=0)
    torch.testing.assert_close(ours, theirs)
    for own, other in zip(ours, theirs, strict=True):
        for name, expected in reference.state[other].items():
            assert (optimizer.state[own][name] - expected).norm() <= 1e-4 * expected.norm()
    assert len(optimizer.rounded) == 3 and all(own.bfloat16().equal(kept) for own, kept in optimizer.rounded.items())
