"""`chunks_match`: a rank's gradient is the same whether its batch goes through in chunks or in one piece."""

from collections.abc import Sequence

import torch

from ddp_lab.training.checks.gradient import decide_on_check, worst_error
from ddp_lab.training.checks.replay import Tensors, norm
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.strategies.options import is_sharded
from ddp_lab.training.wrapper import Wrapper
from ddp_lab.workloads.vlm.chunks import Chunk
from ddp_lab.workloads.vlm.share import Share

NAME = "chunks_match"
_SCALE = 256.0  # lifts the probe's gradient, which is of the order of 1 / vocabulary, above float16's underflow


class ChunkCheck(Hooks):
    def __init__(self, ctx: Context, share: Share) -> None:
        self._ctx, self._share = ctx, share

    def train_end(self, model: Wrapper) -> None:
        if is_sharded(self._ctx.job):
            self._ctx.add_check(NAME, None, "Not run: it needs a model that one rank can run alone. Use strategy=ddp.")
            return
        if not decide_on_check(self._ctx, NAME, sum(parameter.nbytes for parameter in model.parameters())):
            return
        if len(self._share.batch.data) > 1:
            self._check(model.module)
        self._ctx.wait_for_all()  # rank 0 takes the longest, and the next collective has a timeout

    def _check(self, module: torch.nn.Module) -> None:
        ctx, numerics = self._ctx, Numerics(self._ctx)
        whole = numerics.place(self._share.unchunked())
        try:
            with numerics.autocast():
                error, worst = chunking_error(module, self._share.batch.data, whole)
        except torch.OutOfMemoryError:
            ctx.add_check(NAME, None, f"Not checked: rank {ctx.rank}'s batch does not fit the GPU in one piece.")
            return
        # Padding shifts a row's positions, and the rotary embedding's angles then round differently.
        limit = max(1e-3, 16 * torch.finfo(getattr(torch, ctx.precision.rounds_like)).eps)
        ctx.add_check(
            NAME,
            error <= limit,
            f"Rank {ctx.rank}'s chunked gradient differs from the unchunked one in {worst} by {error:.2g} "
            f"(limit {limit:.2g}).",
        )


def chunking_error(module: torch.nn.Module, chunks: Sequence[Chunk], whole: Chunk) -> tuple[float, str]:
    """The largest relative difference in any parameter's gradient, and that parameter."""
    # Some kernels sum a bias's gradient over all positions in its own dtype. In 16 bits that says nothing.
    parameters = {
        name: p for name, p in module.named_parameters() if p.requires_grad and (p.dim() > 1 or p.element_size() > 2)
    }

    def gradients(*parts: Chunk) -> Tensors:
        # Unlike backward(), this stores no gradient, so DDP's hooks stay out of it.
        found = torch.autograd.grad(module(*parts) * _SCALE, list(parameters.values()), materialize_grads=True)
        return dict(zip(parameters, found, strict=True))

    was_training = module.training
    module.eval()  # dropout would draw other masks for other shapes
    try:
        chunked, expected = gradients(*chunks), gradients(whole)
    finally:
        module.train(was_training)
    return worst_error(chunked, expected, {name: norm(gradient) for name, gradient in chunked.items()})
