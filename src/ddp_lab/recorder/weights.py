"""Checksums of the parameters, as often as a small share of the rank's time allows."""

import functools
import time
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist

from ddp_lab.core.runs.events import Averaging, Digest, Layout
from ddp_lab.recorder.collectives import Call, Collectives
from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.device import Device, is_plain
from ddp_lab.recorder.parallelism import Adapter, Named, Replicas

_Seqs = dict[str, int]  # by group, the all-reduce that took a gradient
_SHARE = 0.001  # of the rank's time
_FREE_S = 0.05  # enough for every step of a short job with a small model
_GPU_BYTES_PER_S = 1e12  # a guess, since the host does not wait to see
_PERIOD_WITHOUT_REPLICAS = 64
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16}


class Weights:
    def __init__(
        self, recorder: Recorder, device: Device, collectives: Collectives, adapters: Iterable[Adapter]
    ) -> None:
        self._recorder, self._device, self._collectives, self._adapters = recorder, device, collectives, adapters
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
        self._all_reduced_sizes: dict[int, str] = {}  # and the group of each
        self._reduced_by_hand: dict[str, _Seqs] = {}

    def named(self) -> Named:
        """What this rank holds of every parameter that is trained."""
        models = self.models()
        merged = {name: p for model in models for name, p in model.named_parameters()} | self.optimized(models)
        held = {name: self.held(p) for name, p in merged.items() if p.requires_grad}
        return {name: tensor for name, tensor in held.items() if is_readable(tensor)}

    def of_optimizers(self) -> Iterator[torch.Tensor]:
        return (p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"])

    def optimized(self, models: Iterable[torch.nn.Module] = ()) -> Named:
        """The parameters that optimizers train, by their names in one of these models, or else in their optimizer."""
        names = {id(p): name for model in models for name, p in model.named_parameters()}
        found: Named = {}
        seen, kinds = set(), Counter[str]()
        for optimizer in self.optimizers:
            kinds[kind := type(optimizer).__name__] += 1
            owner = f"{kind} {kinds[kind]}" if kinds[kind] > 1 else kind
            for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
                if p.requires_grad and id(p) not in seen:
                    seen.add(id(p))
                    name = names.get(id(p))
                    if name is None or name in found:
                        name = f"{owner}'s parameter {index} {list(p.shape)}"
                    found[name] = p
        return found

    @functools.cached_property
    def group_reducing_by_hand(self) -> str | None:
        """After the first step: the group over which the script all-reduces all gradients, singly or as one tensor."""
        outside = self._outside()
        groups = [set(self._reduced_by_hand.get(name, ())) for name in outside]
        flat = self._all_reduced_sizes.get(sum(p.numel() for p in outside.values()))
        return min(set.intersection(*groups), default=flat) if groups else None

    def take(self, step: int, where: str | None) -> None:
        """Step -1 is before the first update, and matters only for parameters that no framework made equal."""
        if not dist.is_initialized() or dist.get_world_size() == 1 or self._device.capturing:
            return
        started, gpu_bytes = time.perf_counter(), 0
        self._addresses, self._elements = set(), 0
        groups = []
        for adapter in self._adapters:
            for replicas in adapter.replicas(step):
                groups.append(replicas.group)
                gpu_bytes += self._write(replicas, step, where)
        for replicas, identity in self._replicas_outside(step, groups[:]):
            groups.append(replicas.group)
            gpu_bytes += self._write(replicas, step, where, identity)
        if step < 0:  # that may have left out most parameters, and so says nothing about the cost
            return
        cost_s = time.perf_counter() - started + gpu_bytes / _GPU_BYTES_PER_S
        # The first ones also load kernels, which must not thin out all later ones.
        self._cost_s = min(cost_s, self._cost_s) if step > 0 else cost_s
        self._spent_s += cost_s if step > 0 or cost_s > 4 * _FREE_S else 0.0
        self.period = 1 if groups else _PERIOD_WITHOUT_REPLICAS
        if groups and self._spent_s >= _FREE_S:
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
            self._all_reduced_sizes[tensor.numel()] = call.form.group
            addresses = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            self._all_reduced.setdefault(tensor.untyped_storage(), []).append((addresses, call.form.group, call.seq))

    def _reductions_of(self, parameter: torch.Tensor) -> _Seqs:
        gradient = parameter.grad
        if gradient is None or not is_plain(gradient):
            return {}
        reductions = self._all_reduced.get(gradient.untyped_storage(), ())
        return {group: seq for addresses, group, seq in reductions if gradient.data_ptr() in addresses}

    def _replicas_outside(self, step: int, groups: list[str]) -> Iterator[tuple[Replicas, list[int]]]:
        """A parameter's replicas are in the groups that reduce its gradient. `groups` are those of the frameworks."""
        outside, moment = self._outside(), (0, step + 1)
        if self._recorder.step == 0:
            self._reduced_by_hand |= {name: seqs for name, p in outside.items() if (seqs := self._reductions_of(p))}
        reduced: dict[str, Named] = defaultdict(dict)
        for name, parameter in outside.items():
            for group in self._reduced_by_hand.get(name, ()):
                reduced[group][name] = parameter
        for group, parameters in reduced.items():
            # Where ranks divide the optimizer among them, one name means another parameter on each.
            yield Replicas(group, parameters, moment), [self._reduced_by_hand[name][group] for name in parameters]
        if loose := {name: p for name, p in outside.items() if name not in self._reduced_by_hand}:
            # If they were forgotten, their replicas are where those of the other parameters are.
            world = self._collectives.name_of(dist.group.WORLD)  # type: ignore[arg-type]
            yield Replicas([*groups, *reduced, world][0], loose, moment, loose=list(loose)), []

    def models(self) -> list[torch.nn.Module]:
        return [model for adapter in self._adapters for model in adapter.models()]

    def _outside(self) -> Named:
        """The optimizers' parameters that no framework looks after."""
        inside = {id(p) for model in self.models() for p in model.parameters()}
        if all(id(p) in inside for p in self.of_optimizers()):
            return {}
        return {name: p for name, p in self.optimized().items() if id(p) not in inside and is_trained(p)}

    def held(self, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor that may be sharded."""
        shards = (adapter.shard_of(parameter) for adapter in self._adapters)
        return next((shard for shard in shards if shard is not None), parameter)

    def _write(self, replicas: Replicas, step: int, where: str | None, identity: object = None) -> int:
        """Returns the bytes that a GPU has to read for it. Only ranks with one layout and `identity` are compared."""
        group, parameters, moment, framework, loose, presumed, joining = replicas
        devices = {p.device for p in parameters.values()}
        if len(devices) != 1:
            return 0
        layout = Layout(0, list(parameters), list(loose), bool(framework), framework, list(presumed))
        layout = layout._replace(id=zlib.crc32(repr((layout, identity)).encode()))
        if layout.id not in self._layouts:
            self._layouts.add(layout.id)
            self._recorder.journal.fact(layout)
        self._elements += sum(p.numel() for p in parameters.values() if p.data_ptr() not in self._addresses)
        self._addresses |= {p.data_ptr() for p in parameters.values()}
        # A rate held in a tensor cannot be read without waiting for the GPU.
        given = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
        now, rates = time.time(), [rate for rate in given if isinstance(rate, float)][:8]

        def write(sums: torch.Tensor) -> None:
            checksums = "".join(f"{each & 0xFFFFFFFF:08x}" for each in sums.tolist())
            self._recorder.journal.event(Digest(now, step, group, *moment, layout.id, checksums, rates, joining, where))

        self._device.fetch(torch.stack([_checksum(p) for p in parameters.values()]), write)
        return sum(p.nbytes for p in parameters.values() if p.is_cuda)


def is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and is_readable(parameter)


def is_readable(tensor: torch.Tensor) -> bool:
    # Sharding frees the storage of parameters between uses.
    return is_plain(tensor) and tensor.untyped_storage().nbytes() >= tensor.nbytes > 0 and not tensor.is_complex()


def _checksum(parameter: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of its bits. Unlike a sum of floats, that is the same in any order and on any device."""
    size = parameter.element_size()
    kind = torch.int64 if size == 8 else _AS_INTEGERS.get(size, torch.int32)
    total = parameter.detach().view(kind).sum(dtype=kind)
    return total if kind is torch.int32 else total.to(torch.int32)
