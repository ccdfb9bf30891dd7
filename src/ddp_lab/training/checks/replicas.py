"""The checks that end every training job: the replicas are equal, bit for bit, and finite."""

import zlib
from collections import Counter

import torch
import torch.distributed as dist

from ddp_lab.core.phrases import name_some, ranks_phrase
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.strategies.base import Strategy
from ddp_lab.training.wrapper import Wrapper


class ReplicaCheck(Hooks):
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def train_end(self, model: Wrapper) -> None:
        ctx, ranks = self._strategy.ctx, self._strategy.replicas
        parameters = self._strategy.own_weights()
        own = torch.tensor([checksum(p) for p in parameters.values()], device=ctx.device)
        gathered = [torch.empty_like(own) for _ in range(ctx.world_size)]
        dist.all_gather(gathered, own)
        replicas = [tuple(gathered[rank].tolist()) for rank in ranks]

        differing = [name for name, *sums in zip(parameters, *replicas, strict=True) if len(set(sums)) > 1]
        detail = f"All {len(parameters)} parameter tensors are the same on {ranks_phrase(ranks)}."
        if differing:
            usual, count = Counter(replicas).most_common(1)[0]
            odd = [rank for rank, replica in zip(ranks, replicas, strict=True) if replica != usual]
            who = f"on {ranks_phrase(odd)}" if count > len(ranks) / 2 else "between the ranks"
            detail = f"{len(differing)} of {len(parameters)} parameter tensors differ {who}: {name_some(differing)}."
        if len(ranks) == 1 < ctx.world_size:
            ctx.add_check("replicas_equal", None, "Not run: the weights are sharded, and no two ranks hold the same.")
        else:
            ctx.add_check("replicas_equal", not differing, detail)

        broken = [name for name, p in parameters.items() if not is_finite(p)]
        detail = f"NaN or infinity in {name_some(broken)}." if broken else "No weight is NaN or infinite."
        ctx.add_check("weights_finite", not broken, detail)


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    return bool(torch.stack(tensor.aminmax()).isfinite().all())  # one pass, and no mask of the tensor's size
