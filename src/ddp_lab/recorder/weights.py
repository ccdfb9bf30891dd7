"""Checksums of the parameters, as often as a small share of the rank's time allows."""

import time
import weakref
import zlib
from collections import defaultdict

import torch
import torch.distributed as dist

from ddp_lab.core.runs.events import Averaging, Digest, Layout
from ddp_lab.distributed import torch_private
from ddp_lab.recorder.collectives import Call, Collectives
from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.device import Device, is_plain
from ddp_lab.recorder.reductions import Reductions

_Named = dict[str, torch.Tensor]
_Seqs = dict[str, int]  # by group, the all-reduce that took a gradient
_SHARE = 0.001  # of the rank's time
_FREE_S = 0.05  # enough for every step of a short job with a small model
_GPU_BYTES_PER_S = 1e12  # a guess, since the host does not wait to see
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16}


class Weights:
    def __init__(self, recorder: Recorder, device: Device, collectives: Collectives, reductions: Reductions) -> None:
        self._recorder, self._device, self._collectives, self._reductions = recorder, device, collectives, reductions
        self.optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
        self.period = 1  # of the steps after which checksums are due
        self._layouts: set[int] = set()
        self._cost_s, self._spent_s, self._started = 0.0, 0.0, time.perf_counter()
        self._addresses: set[int] = set()
        self._elements = 0
        self._averages = False
        # By storage and weakly, since the address of a freed activation may become a gradient's.
        self._all_reduced: weakref.WeakKeyDictionary[torch.UntypedStorage, list[tuple[range, str, int]]]
        self._all_reduced = weakref.WeakKeyDictionary()
        self._reduced_by_hand: dict[str, _Seqs] = {}

    def named(self) -> _Named:
        """Every parameter that is trained."""
        wrapped = [dict(model.module.named_parameters()) for model, _ in self._reductions.alive()]
        merged = {name: p for parameters in wrapped for name, p in parameters.items()} | self._outside_ddp()
        return {name: p for name, p in merged.items() if _is_trained(p)}

    def take(self, step: int, where: str | None) -> None:
        """Step -1 is before the first update, and matters only for parameters that DDP did not make equal."""
        if not dist.is_initialized() or dist.get_world_size() == 1 or self._device.capturing:
            return
        started, gpu_bytes = time.perf_counter(), 0
        self._addresses, self._elements = set(), 0
        for model, wrapper in self._reductions.alive() if step >= 0 else ():
            own = model.module.named_parameters()
            parameters: _Named = {
                name: p for name, p in own if name not in model.parameters_to_ignore and _is_trained(p)
            }
            loose = [name for name, p in parameters.items() if wrapper.bucketed.get(name) is not p]
            digest = Digest(
                0.0,
                step,
                wrapper.group,
                wrapper.last_seq,
                wrapper.updates_since,
                0,
                "",
                [],
                torch_private.is_joining(model),
                where,
            )
            gpu_bytes += self._write(digest, parameters, Layout(0, list(parameters), loose, True))
        gpu_bytes += self._take_outside_ddp(step, where)
        if step < 0:  # that left out DDP's parameters, and so says nothing about the cost
            return
        cost_s = time.perf_counter() - started + gpu_bytes / _GPU_BYTES_PER_S
        # The first ones also load kernels, which must not thin out all later ones.
        self._cost_s = min(cost_s, self._cost_s) if step > 0 else cost_s
        self._spent_s += cost_s if step > 0 or cost_s > 4 * _FREE_S else 0.0
        if self._spent_s >= _FREE_S:
            # Ranks cannot confer, so each picks a power of two by its own costs. Their steps then still meet.
            step_s = (time.perf_counter() - self._started) / (step + 1)
            self.period = 1 << int(self._cost_s / (_SHARE * step_s)).bit_length()

    def between_steps(self, tensor: torch.Tensor) -> None:
        """It is all-reduced before the step's first backward pass. Notices local SGD and its kin."""
        if self._averages or not is_plain(tensor):
            return
        if tensor.data_ptr() in self._addresses or tensor.numel() == self._elements > 1:
            self._averages = True
            self._recorder.journal.fact(Averaging(self._recorder.step))

    def after_first_backward(self, tensors: list[torch.Tensor], call: Call) -> None:
        """They are all-reduced in the first step, which shows the gradients that the script reduces itself."""
        for tensor in filter(is_plain, tensors):
            addresses = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            self._all_reduced.setdefault(tensor.untyped_storage(), []).append((addresses, call.form.group, call.seq))

    def _reductions_of(self, parameter: torch.Tensor) -> _Seqs:
        gradient = parameter.grad
        if gradient is None or not is_plain(gradient):
            return {}
        reductions = self._all_reduced.get(gradient.untyped_storage(), ())
        return {group: seq for addresses, group, seq in reductions if gradient.data_ptr() in addresses}

    def _take_outside_ddp(self, step: int, where: str | None) -> int:
        """A parameter's replicas are in the groups that reduce its gradient, so each such group has a digest."""
        outside = self._outside_ddp()
        if self._recorder.step == 0:
            self._reduced_by_hand |= {name: seqs for name, p in outside.items() if (seqs := self._reductions_of(p))}
        reduced: dict[str, _Named] = defaultdict(dict)
        for name, parameter in outside.items():
            for group in self._reduced_by_hand.get(name, ()):
                reduced[group][name] = parameter
        gpu_bytes = 0
        for group, parameters in reduced.items():
            # Where ranks divide the optimizer among them, one name means another parameter on each.
            identity = [self._reduced_by_hand[name][group] for name in parameters]
            digest = Digest(0.0, step, group, 0, step + 1, 0, "", [], False, where)
            gpu_bytes += self._write(digest, parameters, Layout(0, list(parameters), [], False), identity)
        if loose := {name: p for name, p in outside.items() if name not in self._reduced_by_hand}:
            # If they were forgotten, their replicas are where those of the other parameters are.
            groups = [*(wrapper.group for _, wrapper in self._reductions.alive()), *reduced]
            group = groups[0] if groups else self._collectives.name_of(dist.group.WORLD)  # type: ignore[arg-type]
            digest = Digest(0.0, step, group, 0, step + 1, 0, "", [], False, where)
            gpu_bytes += self._write(digest, loose, Layout(0, list(loose), list(loose), False))
        return gpu_bytes

    def _outside_ddp(self) -> _Named:
        inside = {id(p) for model, _ in self._reductions.alive() for p in model.module.parameters()}
        outside = {}
        for optimizer in self.optimizers:
            for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
                if id(p) not in inside and _is_trained(p):
                    inside.add(id(p))
                    outside[f"{type(optimizer).__name__}'s parameter {index} {list(p.shape)}"] = p
        return outside

    def _write(self, digest: Digest, parameters: _Named, layout: Layout, identity: object = None) -> int:
        """Returns the bytes that a GPU has to read for it. Only ranks with one layout and `identity` are compared."""
        devices = {p.device for p in parameters.values()}
        if len(devices) != 1:
            return 0
        layout = layout._replace(id=zlib.crc32(repr((layout, identity)).encode()))
        if layout.id not in self._layouts:
            self._layouts.add(layout.id)
            self._recorder.journal.fact(layout)
        self._elements += sum(p.numel() for p in parameters.values() if p.data_ptr() not in self._addresses)
        self._addresses |= {p.data_ptr() for p in parameters.values()}
        # A rate held in a tensor cannot be read without waiting for the GPU.
        rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
        digest = digest._replace(
            time=time.time(), layout=layout.id, learning_rates=[r for r in rates if isinstance(r, float)][:8]
        )

        def write(sums: torch.Tensor) -> None:
            self._recorder.journal.event(
                digest._replace(checksums="".join(f"{s & 0xFFFFFFFF:08x}" for s in sums.tolist()))
            )

        self._device.fetch(torch.stack([_checksum(p) for p in parameters.values()]), write)
        return sum(p.nbytes for p in parameters.values() if p.is_cuda)


def _is_trained(parameter: torch.Tensor) -> bool:
    # FSDP frees the storage of parameters between uses.
    return (
        parameter.requires_grad
        and is_plain(parameter)
        and parameter.untyped_storage().nbytes() >= parameter.nbytes > 0
        and not parameter.is_complex()
    )


def _checksum(parameter: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of its bits. Unlike a sum of floats, that is the same in any order and on any device."""
    size = parameter.element_size()
    kind = torch.int64 if size == 8 else _AS_INTEGERS.get(size, torch.int32)
    total = parameter.detach().view(kind).sum(dtype=kind)
    return total if kind is torch.int32 else total.to(torch.int32)
