"""DeepSpeed's ZeRO. Its engine owns the backward pass, the loss scale, the clipping and the step."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.phrases import counted, name_some
from ddp_lab.core.step import Step
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.base import Tensors
from ddp_lab.training.strategies.deepspeed_config import IGNORED_KEYS, compute_dtype, engine_config, own_settings
from ddp_lab.training.strategies.options import DeepSpeed
from ddp_lab.training.strategies.sharded import ShardedStrategy, batch_norms
from ddp_lab.training.strategies.transfer import State
from ddp_lab.training.wrapper import Wrapper

# ZeRO gives the optimizer one flat slice of all parameters, which only a rule for single elements does not notice.
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
# Where its optimizers keep the float32 copy of the weights, and their part of the gradient.
_PARTITIONS = (
    *("single_partition_of_fp32_groups", "averaged_gradients", "all_grad_tensors"),
    *("fp32_partitioned_groups_flat", "grad_partitions_flat_buffer"),
)
_BUCKET_ELEMENTS = 50_000_000  # its default of ten times as many takes 2 GB, whatever the model


class DeepSpeedStrategy(ShardedStrategy):
    shaping_keys = ("strategy.config",)
    _engine: Any
    _first: Any = None  # the parameter that ZeRO-3 partitioned first, which knows how to do so for others

    def __init__(self, ctx: Context, numerics: Numerics, clock: StepClock) -> None:
        super().__init__(ctx, numerics, clock)
        self._option: DeepSpeed = ctx.job.strategy.build()
        own = own_settings(self._option.config, self._option.stage, ctx.job) if self._option.config else {}
        if ignored := [key for key in IGNORED_KEYS if key in own]:
            ctx.add_note(f"The job's own settings apply instead of strategy.config's {name_some(ignored)}.")
        self._config = engine_config(own, self._option.stage, ctx.job)
        self._deepspeed = _import_deepspeed(ctx)
        self._dtype = self.sum_dtype = getattr(torch, compute_dtype(ctx.job))
        if self._dtype == torch.float16 and not self._deepspeed.get_accelerator().is_fp16_supported():
            raise Unsupported(
                f"DeepSpeed has no float16 on this {ctx.device.type} device, and precision={ctx.job.precision.name} "
                "needs it. Use precision=bf16_mixed, or strategy=fsdp."
            )
        self.input_dtype = self._dtype if ctx.precision.autocast else None
        self.scaler = torch.amp.GradScaler(enabled=False)
        self._anchor: torch.Tensor | int = 0

    def prepare(self, recipe: Recipe) -> None:
        ctx, job = self.ctx, self.ctx.job
        module, weights = self._build(recipe, self._option.sharded_init if self._option.stage == 3 else False)
        if self.input_dtype:
            for part in batch_norms(module):
                part.to(self.input_dtype)
        self._measure(recipe, module)  # at stage 3 the parameters lose their shapes
        self._shapes = {name: _outline(value) for name, value in module.state_dict().items()}
        self._keep_plain_copy(module)
        self._blocks(recipe, module)
        if weights is not None:
            self._load_weights(module, weights)
        if job.compile:
            recipe.compile_model(ctx, module)
        self.model = _Engine(module, self.input_dtype)
        self._adopt(recipe, module)
        self._start_engine(module, self.schedule.optimizer)
        self.model.engine = [self._engine]

    def _start_engine(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        config = self._config
        if isinstance(optimizer, tuple(getattr(torch.optim, name) for name in _ELEMENTWISE)):
            config["zero_allow_untested_optimizer"] = True
        elif not config.get("zero_allow_untested_optimizer") and "deepspeed" not in type(optimizer).__module__:
            raise Unsupported(
                f"ZeRO flattens the parameters, and {type(optimizer).__name__} may need their shapes. Use "
                'strategy=ddp, or if it does not, set "zero_allow_untested_optimizer": true in a strategy.config.'
            )
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        left_out = [name for name, p in module.named_parameters() if p.requires_grad and p not in trained]
        if left_out and self.ctx.job.max_grad_norm is not None:
            raise Unsupported(
                f"max_grad_norm clips by the norm of all gradients, but DeepSpeed has none for {name_some(left_out)}, "
                "which the optimizer lacks. Freeze them with requires_grad_(False), or give them to the optimizer."
            )
        for parameter in set(module.parameters()) - trained:
            parameter.requires_grad_(False)  # nothing would reduce or clear its gradient
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.schedule.set_aside_idle_groups()  # the engine would drop an empty one behind the scheduler's back
        # Its partitions are the trained parameters end to end, so a checkpoint fits only if those are the same.
        self.parameter_groups = [[name for name in names if name in self._trained] for names in self.parameter_groups]
        for key in ("reduce_bucket_size", "allgather_bucket_size"):
            config["zero_optimization"].setdefault(key, min(_BUCKET_ELEMENTS, 2 * self.parameter_count))
        if self.input_dtype:  # the engine turns off any autocast around it
            module.forward = self.numerics.autocast()(module.forward)
        try:
            self._engine = self._deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        except (ValueError, AssertionError) as error:  # how it refuses a config
            raise InvalidInput(f"DeepSpeed refuses this job: {error}") from error
        from ddp_lab.training.strategies.deepspeed_files import SafeFiles

        self._files = self._engine.checkpoint_engine = SafeFiles()
        # Rank 0 alone would copy scripts into each checkpoint, and on a full disk leave the others in a barrier.
        self._engine._copy_recovery_script = lambda _folder: None

    def _take_weight(self, target: torch.Tensor, weight: torch.Tensor) -> None:
        if not isinstance(target, torch.nn.Parameter):
            torch.utils.swap_tensors(target, weight.to(self.ctx.device, target.dtype, copy=True))
            return
        weight = weight.to(self.ctx.device, self._dtype if weight.is_floating_point() else None, copy=True)
        torch.utils.swap_tensors(target, torch.nn.Parameter(weight, target.requires_grad))
        if self._first is None:
            self._deepspeed.zero.Init(torch.nn.ParameterList([target]), config_dict_or_path=self._config)
            self._first = target
        else:
            self._first.convert_to_zero_parameters([target])

    @property
    def replicas(self) -> list[int]:
        return [self.ctx.rank] if self._option.stage == 3 else list(range(self.ctx.world_size))

    def listeners(self) -> Sequence[Hooks]:
        return () if self.ctx.precision.loss_scaling else [_SkipCheck(self.ctx, self._engine)]

    @property
    def loss_scale(self) -> float:
        return float(self._engine.optimizer.loss_scale)

    def micro_batch(self, step: Step, number: int) -> AbstractContextManager[object]:
        self._is_last = number == self.ctx.job.grad_accum
        if self.ctx.job.find_unused_parameters and self._option.stage < 3:
            self._anchor = _EveryGradient.apply(*self._trained.values())
        return nullcontext()

    def backward(self, share: torch.Tensor) -> None:
        self._engine.backward(share * self.divisor + self._anchor, scale_wrt_gas=False)
        if not self._is_last:
            self._engine.step()  # which only counts the micro-batch

    def unscale(self, loss_scale: float) -> None:
        """The engine does so in its step."""

    def step(self) -> torch.Tensor:
        self.clock.enter("optimizer")
        self._engine.step()
        norm = self._engine.get_global_grad_norm()
        return torch.as_tensor(torch.nan if norm is None else norm)

    def own_weights(self) -> Tensors:
        return {name: getattr(p, "ds_tensor", p).detach() for name, p in self.model.module.named_parameters()}

    def gradient_tensors(self) -> Iterator[Any]:
        yield from super().gradient_tensors()
        yield [parameter.data for parameter in self._parameters]  # stage 3 keeps the small ones whole
        partitions = [getattr(self._engine.optimizer, name, None) for name in _PARTITIONS]
        yield from (partitions, [part.grad for part in tensors_in(partitions) if part.is_leaf])  # where it offloads

    def whole_weights(self) -> Tensors:
        def gathered() -> Iterator[tuple[str, torch.Tensor]]:
            for name, parameter in self.model.module.named_parameters():
                with self._deepspeed.zero.GatheredParameters([parameter]):
                    yield name, parameter.detach()

        return self._on_rank_0(gathered())

    def whole_gradients(self) -> Tensors:
        def gradient(parameter: Any) -> torch.Tensor:
            if self._option.stage == 3:
                return self._deepspeed.utils.safe_get_full_grad(parameter)
            return parameter.get_full_hp_grad()  # that helper would take a `.grad` of which only a part is reduced

        return self._on_rank_0((name, gradient(p) / self.loss_scale) for name, p in self._trained.items())

    def state_dict(self) -> State:
        groups = self.schedule.optimizer.param_groups
        return {"model": self._shapes, "optimizer": {"param_groups": [group | {"params": []} for group in groups]}}

    def save_shards(self, folder: Path) -> None:
        self._engine.save_checkpoint(folder.parent, tag=folder.name, save_latest=False)
        self._files.raise_what_failed()

    def load_state_dict(self, outlines: State, saved: State | None, shards: Path) -> None:
        self._engine.load_checkpoint(str(shards.parent), tag=shards.name)
        for group, settings in zip(
            self.schedule.optimizer.param_groups, outlines["optimizer"]["param_groups"], strict=True
        ):
            group.update({key: value for key, value in settings.items() if key != "params"})

    def keys_to_keep(self, saved_config: Mapping[str, Any]) -> dict[str, str]:
        reason = "DeepSpeed reads only its own partitions"
        return dict.fromkeys(("strategy", "strategy.stage", "world_size"), reason)


def _import_deepspeed(ctx: Context) -> Any:
    os.environ["DS_ACCELERATOR"] = ctx.device.type  # else it takes a GPU wherever there is one
    if ctx.device.type == "cuda":  # it takes this for the GPU's index, which ranks may share
        os.environ["LOCAL_RANK"] = str(ctx.device.index)
        os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
    import deepspeed

    deepspeed.utils.logger.setLevel(max(ctx.log.level, logging.WARNING))
    # On a CPU it would first spend a minute on compiling an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _outline(value: object) -> torch.Tensor | None:
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else None


class _Engine(Wrapper):
    engine: list[Any]  # in a list, so that torch does not take it for a second way to the parameters

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        engine = self.engine[0]
        with torch.autocast(engine.device.type, enabled=False):  # which it would do itself, with a warning
            return engine(*args, **kwargs)


class _EveryGradient(torch.autograd.Function):
    """A zero for the loss that depends on every parameter.

    ZeRO reduces gradients as they come, so ranks that used other layers would add up different ones. Made before the
    forward pass, this node runs last, and all gradients then come in one order on every rank.
    """

    @staticmethod
    def forward(node: Any, *parameters: torch.Tensor) -> torch.Tensor:
        node.parameters = parameters
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(node: Any, _gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(parameter.new_zeros(()).expand_as(parameter) for parameter in node.parameters)


class _SkipCheck(Hooks):
    """Even without loss scaling the engine drops an update whose gradient is not finite, and says nothing."""

    def __init__(self, ctx: Context, engine: Any) -> None:
        self._ctx, self._engine = ctx, engine

    def train_end(self, model: Wrapper) -> None:
        if skipped := self._engine.skipped_steps:
            detail = f"DeepSpeed dropped {counted(skipped, 'update')} whose gradient held NaN or infinity."
            self._ctx.add_check("updates_applied", False, detail)
