"""The norm of all gradients, for clipping or only for the record."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.optimizers import MeasuresNorm
from ddp_lab.training.shards import local


class GradientNorm:
    def __init__(
        self,
        parameters: list[torch.nn.Parameter],
        optimizer: torch.optim.Optimizer,
        clock: StepClock,
        shard_group: dist.ProcessGroup | None = None,
    ) -> None:
        """`shard_group` has the ranks that hold one gradient between them, if it is sharded."""
        self._parameters, self._clock, self._shard_group = parameters, clock, shard_group
        # This one only reads the gradients, and leaves enough of the GPU's bandwidth for a second reader.
        is_fused = type(optimizer) is torch.optim.AdamW and all(group["fused"] for group in optimizer.param_groups)
        self._measuring = optimizer if isinstance(optimizer, MeasuresNorm) else None
        self._stream = torch.cuda.Stream() if is_fused and parameters[0].is_cuda and shard_group is None else None

    @contextmanager
    def around_update(self, limit: float | None) -> Iterator[torch.Tensor]:
        """Clips to `limit`, and gives the norm from before that. The clock is paused, and runs again inside."""
        if limit is not None:
            self._clock.enter("optimizer")
            norm = self._compute()
            torch.nn.utils.clip_grads_with_norm_(self._parameters, limit, norm)
            yield norm
        elif self._measuring is not None:
            self._clock.enter("optimizer")
            yield (norm := self._parameters[0].new_empty(()))
            norm.copy_(self._measuring.gradient_norm)
        elif self._stream is None:
            norm = self._compute()  # only for the record, so off the clock
            self._clock.enter("optimizer")
            yield norm
        else:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                norm = self._compute()
            self._clock.enter("optimizer")
            yield norm
            torch.cuda.current_stream().wait_stream(self._stream)

    def _compute(self) -> torch.Tensor:
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if self._shard_group is None:
            return self._norm_of(gradients)
        own = self._norm_of([local(gradient) for gradient in gradients])
        square = own.to(self._clock.device).square()  # offloaded gradients are on the host
        dist.all_reduce(square, group=self._shard_group)
        return square.sqrt().to(own.device)

    @staticmethod
    def _norm_of(gradients: list[torch.Tensor]) -> torch.Tensor:
        gradients = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        if all(gradient.element_size() >= 4 for gradient in gradients):
            return torch.nn.utils.get_total_norm(gradients)
        # A norm above 65504 would overflow float16.
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float32) for gradient in gradients]
        return torch.nn.utils.get_total_norm(norms)
