"""The probe's life in a rank: follow the gradients while the job trains, then time the group.

The job runs with one bucket, so no reduction disturbs the backward pass that is timed.
"""

import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.probes import Probe, write_probe
from ddp_lab.distributed import torch_private
from ddp_lab.recorder.probe.costs import Reduce, ScratchBucket, Stopwatch
from ddp_lab.recorder.probe.gradients import GradientTimes

_DEFAULT_CAP_BYTES = 25 * 2**20
_TRIAL_MS = 4.0, 30.0  # the least and the most; between them, a quarter of a step


class BucketProbe:
    def __init__(self, files: RankFiles) -> None:
        self._files, self._times = files, GradientTimes()
        self._step_ends: list[float] = []

    def follow(self, model: DistributedDataParallel, own_caps_mb: Sequence[float] = ()) -> None:
        """A script calls this for each of its wrappers, with the bucket sizes that it had asked for."""
        self._times.follow(model, own_caps_mb)
        # torch.compile cuts its graph by this size. Left whole, it would hand over all gradients at its end.
        model.bucket_bytes_cap = int(max(own_caps_mb) * 2**20) if own_caps_mb else _DEFAULT_CAP_BYTES

    def step_ended(self, index: int, is_measured: bool) -> None:
        self._times.step_ended(index, is_measured)
        self._step_ends.append(time.perf_counter())

    def finish(self) -> None:
        wrappers = list(self._times.trained().values())
        if not wrappers:
            return
        models, backwards = self._times.models(), self._times.backwards()
        main = max(zip(models, wrappers, strict=True), key=lambda pair: sum(g.bytes for g in pair[0].gradients))[1]
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for wrapper in wrappers:
            for parameter, sparse in torch_private.bucketed_parameters(wrapper):
                if not sparse:
                    by_dtype.setdefault(parameter.dtype, []).append(parameter)
        group, device = main.process_group, torch_private.bucketed_parameters(main)[0][0].device

        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            reduce, hook, hook_timed = _way_to_reduce(main, device)
            stopwatch = Stopwatch(group, device, reduce, self._trial_ms(group, device))
            costs = [cost for parameters in by_dtype.values() for cost in stopwatch.costs(parameters)]
        probe = Probe(
            group=dist.get_process_group_ranks(group),
            backend=str(dist.get_backend(group)),
            on_gpu=device.type == "cuda",
            compiled=torch_private.has_compiled(),
            hook=hook,
            hook_timed=hook_timed,
            load_cores=round(stopwatch.load_cores, 3),
            models=models,
            backwards=backwards,
            costs=costs,
        )
        write_probe(self._files, probe)

    def _trial_ms(self, group: dist.ProcessGroup, device: torch.device) -> float:
        step_s = statistics.median([end - begin for begin, end in pairwise(self._step_ends)] or [0.0])
        agreed = torch.full((2,), min(max(step_s * 1e3 / 4, _TRIAL_MS[0]), _TRIAL_MS[1]), device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
        return agreed[0].item()


def _way_to_reduce(model: DistributedDataParallel, device: torch.device) -> tuple[Reduce, str | None, bool]:
    """How to reduce a scratch bucket, the comm hook's name, and whether that way is the job's own."""
    group = model.process_group

    def plain(bucket: ScratchBucket) -> Any:
        return dist.all_reduce(bucket.buffer(), group=group, async_op=True)

    registered = torch_private.comm_hook_of(model)
    if registered is None:
        return plain, None, True
    hook, state = registered
    name = getattr(hook, "__qualname__", type(hook).__name__)
    try:
        hook(state, ScratchBucket(torch.zeros(256, device=device), 256)).wait()
    except Exception:  # a user's hook may need the real parameters, or state for the real buckets
        return plain, name, False
    return lambda bucket: hook(state, bucket), name, True
