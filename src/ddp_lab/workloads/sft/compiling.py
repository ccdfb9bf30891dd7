"""What compile=true does: it compiles the layers and the loss, and under a GPU's autocast spares passes over memory."""

from collections.abc import Callable
from typing import Any

import torch

from ddp_lab.distributed import torch_private
from ddp_lab.training.context import Context
from ddp_lab.training.strategies.options import is_sharded
from ddp_lab.workloads.huggingface.loading import first_line
from ddp_lab.workloads.sft import Sft
from ddp_lab.workloads.sft.fast import one_pass
from ddp_lab.workloads.sft.fast.graphs import can_fill_buckets
from ddp_lab.workloads.sft.fast.linear import Linear, replace_linear_layers
from ddp_lab.workloads.sft.fast.tied import join_tied_gradients
from ddp_lab.workloads.sft.options import Speed, fall_back, on_any_rank

LEAST_ROUNDED_WEIGHTS = 2**21  # for a smaller layer, launching AdamW's kernel takes far longer than running it


def compile_step(sft: Sft, ctx: Context, model: torch.nn.Module, speed: Speed) -> None:
    """Compiles a layer once for all layers and all lengths, which takes a fraction of the whole model's time."""
    if speed.on_gpus and ctx.dtype == torch.float32 and ctx.precision.autocast and not is_sharded(ctx.job):
        spare_casts_and_copies(ctx, model, speed)  # uncompiled, it would cost the host more than it saves the GPU
    torch_private.tune_compiler_for_layers()
    compiler = _Compiler(sft, ctx)
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    for layer in max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[model]):
        torch_private.compile_in_place(layer, compiler.compile)
    criterion = compiler.compile(speed.criterion)
    # Kernels that do not know the vocabulary's size read the logits one by one.
    speed.criterion = lambda logits, targets: criterion(torch_private.with_fixed_width(logits), targets)


def spare_casts_and_copies(ctx: Context, model: torch.nn.Module, speed: Speed) -> None:
    if speed.graphs:
        speed.graphs.fills_buckets = can_fill_buckets(ctx.job)
    replace_linear_layers(model, ask_for_places=speed.fills_buckets)
    if speed.labelled_logits:  # whose trial has shown that the logits come from the head
        join_tied_gradients(model)


def one_pass_adamw(sft: Sft, ctx: Context, model: torch.nn.Module, speed: Speed) -> one_pass.AdamW | None:
    """A collective. For a model whose layers can read the weights that it rounds."""
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    layers = [layer for layer in layers if layer.weight.numel() >= LEAST_ROUNDED_WEIGHTS]
    if not layers or ctx.precision.autocast != "bfloat16" or ctx.precision.loss_scaling:
        return None
    obstacle = "the model changes them itself" if speed.changes_its_weights else _obstacle_to_kernel(ctx)
    if obstacle := on_any_rank(ctx, obstacle):  # the two kernels round differently, so the replicas would part
        ctx.add_note(f"AdamW cannot round the weights for compile=true: {obstacle}. The job uses torch's fused AdamW.")
        return None
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = one_pass.AdamW(trainable, sft.learning_rate, [layer.weight for layer in layers], torch.bfloat16)
    for layer in layers:
        if layer.weight in optimizer.rounded:
            layer.rounded = torch_private.with_fixed_shape(optimizer.rounded[layer.weight])
    return optimizer


def _obstacle_to_kernel(ctx: Context) -> str | None:
    try:
        one_pass.try_kernel(ctx.device, torch.bfloat16)
    except Exception as error:
        return f"Triton cannot build its kernel: {first_line(error).rstrip('.')}"
    return None


class _Compiler:
    """Once it has failed, everything runs uncompiled."""

    def __init__(self, sft: Sft, ctx: Context) -> None:
        self._sft, self._ctx, self._has_failed = sft, ctx, False

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(function, dynamic=True)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._has_failed:
                try:
                    return compiled(*args, **kwargs)
                except Exception as error:
                    if not torch_private.is_compiler_error(error):
                        raise
                    self._has_failed = True
                    obstacle = f"the compiler fails: {first_line(getattr(error, 'inner_exception', error))}"
                    fall_back(self._sft, self._ctx, "compile=true", obstacle, "runs uncompiled")
            return function(*args, **kwargs)

        return call
