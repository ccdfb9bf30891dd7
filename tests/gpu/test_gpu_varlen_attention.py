import pytest
import torch

from ddp_lab.distributed.nested import map_tensors
from ddp_lab.workloads.sft.attention import Packing, packed_attention
from ddp_lab.workloads.sft.fast import varlen_attention

pytestmark = pytest.mark.gpu
BATCHES = [([1], 0), ([3, 1, 1, 64, 65, 128], 0), ([700, 30, 211, 25], 24), ([201, 333, 260], 200)]


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "dtype"),
    [(12, 2, 128, torch.bfloat16), (9, 3, 64, torch.float16), (4, 4, 16, torch.bfloat16)],
)
def test_the_output_and_the_gradients_are_those_of_float32_attention(heads, key_heads, width, dtype):
    torch.manual_seed(0)
    for lengths, prefix in BATCHES:
        packing = map_tensors(lambda part: part.cuda(), Packing.of(lengths, prefix=prefix).with_stretches())
        parts = [
            2 * torch.randn(len(packing.cells), count, width).cuda().to(dtype)
            for count in (heads, key_heads, key_heads)
        ]
        if not varlen_attention.fits(*parts[:2]):
            pytest.skip("the kernels are for Hopper")
        query, key, value = (part.requires_grad_() for part in parts)
        whole = packing.whole if prefix else slice(None)
        found = varlen_attention.varlen_attention(
            query, key[whole], value[whole], packing.keys_seen, packing.seen_by, 0.1
        )
        wide = (part.float().transpose(0, 1)[None] for part in parts)
        expected = packed_attention(None, *wide, None, packing=packing, scaling=0.1)[0][0]
        gradient = torch.randn_like(found)
        results = ((out, *torch.autograd.grad(out, parts, gradient.to(out))) for out in (found, expected))
        for ours, theirs in zip(*results, strict=True):
            assert (ours - theirs).float().norm() <= 2 * torch.finfo(dtype).eps * theirs.float().norm() + 1e-3
