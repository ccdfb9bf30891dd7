"""What a checkpoint holds, as tensors and plain values only, and how that gets back into a training."""

import zlib
from collections.abc import Sequence

import numpy
import torch
import torch.distributed as dist

from ddp_lab.core.runs.checkpoints import Checkpoint
from ddp_lab.distributed.nested import map_tensors, tensors_in
from ddp_lab.distributed.randomness import random_state, restore_random_state
from ddp_lab.training.batch import Batch
from ddp_lab.training.strategies.base import Strategy
from ddp_lab.training.strategies.transfer import State, outline


class TrainingState:
    """The parts of a training that change as it goes on. Make it before the first update."""

    def __init__(self, strategy: Strategy) -> None:
        self.ctx, self.strategy = strategy.ctx, strategy
        self.schedule, self.optimizer, self.scaler = strategy.schedule, strategy.schedule.optimizer, strategy.scaler
        groups = self.optimizer.param_groups
        self._first_settings = [{k: v for k, v in group.items() if _is_setting(k, v)} for group in groups]

    def shared(self) -> State:
        """What is the same on all ranks. Buffers may differ, but DDP spreads rank 0's before the next forward pass."""
        return {
            **self.strategy.state_dict(),
            "optimizer_layout": self._optimizer_layout(),
            "optimizer_first_settings": self._first_settings,
            "scheduler": self.schedule.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def own(self, step: int, last_batches: Sequence[Batch]) -> State:
        python, (kind, keys, *rest), on_cpu, on_device = random_state(self.ctx.device)
        return {
            "batches": step * self.ctx.job.grad_accum,
            "last_batches_crc32": fingerprint(last_batches),
            "random": {"python": python, "numpy": (kind, keys.tolist(), *rest), "cpu": on_cpu, "cuda": on_device},
            **self.strategy.rank_state(),
        }

    def misfit(self, shared: State) -> str | None:
        """Why that state is not one of this model and optimizer."""
        ours, theirs = _shapes(self.strategy.state_dict()["model"]), _shapes(shared["model"])
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            there, here = (shapes.get(differing[0], "absent") for shapes in (theirs, ours))
            more = f", and {len(differing) - 1} more differ" if differing[1:] else ""
            return f"another model: {differing[0]} is {there} there and {here} here{more}"
        kinds = shared["optimizer_layout"]["kind"], type(self.optimizer).__name__
        if kinds[0] != kinds[1]:
            return f"another optimizer: {kinds[0]} there and {kinds[1]} here"
        if shared["optimizer_layout"] != self._optimizer_layout():
            return "an optimizer of other parameters, or of other groups of them"
        return None

    def load(self, shared: State | None, own: State | None, checkpoint: Checkpoint) -> None:
        """A collective. Only rank 0 has `shared`. A rank that the checkpoint's job did not have has no `own`."""
        device, box = self.ctx.device, [_without_bulk(shared) if shared else None]
        dist.broadcast_object_list(box, src=0)
        small = box[0]
        assert small is not None
        settings = self._own_settings(small, checkpoint.manifest.step)
        for group, own_settings in zip(small["optimizer"]["param_groups"], settings, strict=True):
            group.update(own_settings)
        self.strategy.load_state_dict(small, shared, checkpoint.shards)
        if small["scaler"]:
            self.scaler.load_state_dict(small["scaler"])
        if own is None:
            return
        self.strategy.load_rank_state(own)

        saved, (kind, keys, *rest) = own["random"], own["random"]["numpy"]
        on_device = random_state(device)[3] if saved["cuda"] is None else saved["cuda"]
        restore_random_state((saved["python"], (kind, numpy.array(keys), *rest), saved["cpu"], on_device), device)

    def _own_settings(self, shared: State, step: int) -> list[State]:
        """For each group of parameters, the settings in which this job goes its own way, and not the checkpoint's."""
        # What the workload or the optimizer has changed goes on from there, unless this job asks for another setting.
        own = [
            {name: value for name, value in ours.items() if name not in theirs or theirs[name] != value}
            for theirs, ours in zip(shared["optimizer_first_settings"], self._first_settings, strict=True)
        ]
        scheduled = shared.get("scheduler")
        if scheduled or self.schedule.scheduler is not None:
            self.schedule.fast_forward(scheduled["steps"] if scheduled else step)
            for settings, first, group in zip(own, self._first_settings, self.optimizer.param_groups, strict=True):
                moved = [name for name, value in first.items() if group[name] != value]
                # A cycle may be back at its first momentum just here, where the checkpoint's schedule was not.
                cycled = ("momentum", "betas") if "max_momentum" in group else ()
                settings |= {name: group[name] for name in ("lr", "initial_lr", *moved, *cycled) if name in group}
        return own

    def _optimizer_layout(self) -> State:
        return {"kind": type(self.optimizer).__name__, "groups": self.strategy.parameter_groups}


def fingerprint(batches: Sequence[Batch]) -> int:
    crc32 = 0
    for tensor in (tensor for batch in batches for tensor in tensors_in(batch.data)):
        if _is_dense(tensor):
            crc32 = zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy().data, crc32)
    return crc32


def _is_setting(name: str, value: object) -> bool:
    return name != "params" and isinstance(value, bool | int | float | str | tuple | None)


def _shapes(state: State) -> dict[str, str]:
    return {name: str(list(v.shape)) if isinstance(v, torch.Tensor) else "no tensor" for name, v in state.items()}


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _is_bulk(tensor: torch.Tensor) -> bool:
    return _is_dense(tensor) and tensor.dim() > 0  # an optimizer wants its counts of steps on the CPU


def _without_bulk(shared: State) -> State:
    return map_tensors(lambda tensor: outline(tensor) if _is_bulk(tensor) else tensor.clone(), shared)
