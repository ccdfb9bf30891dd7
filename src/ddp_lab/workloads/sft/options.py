"""The fast options that a job asks for and its model can take."""

from dataclasses import dataclass
from typing import Any

import torch

from ddp_lab.core.job import Job
from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.training.context import Context
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.strategies.options import is_sharded
from ddp_lab.workloads.sft import Sft
from ddp_lab.workloads.sft.fast import one_pass
from ddp_lab.workloads.sft.fast.graphs import GraphedLoss
from ddp_lab.workloads.sft.flops import FlopCount
from ddp_lab.workloads.sft.loss import Criterion, mean_cross_entropy, next_token_loss
from ddp_lab.workloads.sft.trials import Trials


@dataclass
class Speed:
    padding: str
    labelled_logits: bool
    flops: FlopCount
    on_gpus: bool  # all ranks are
    shares_prefix: bool = False
    changes_its_weights: bool = False  # in a forward pass, as RWKV does when it turns from evaluation to training
    criterion: Criterion = mean_cross_entropy
    graphs: GraphedLoss | None = None
    optimizer: one_pass.AdamW | None = None  # where the layers read the rounded weights that it keeps

    @property
    def fills_buckets(self) -> bool:
        return self.graphs is not None and self.graphs.fills_buckets

    def loss(self, model: torch.nn.Module, data: Any) -> torch.Tensor:
        return next_token_loss(model, criterion=self.criterion, **data)


def choose_speed(sft: Sft, ctx: Context, model: torch.nn.Module) -> Speed:
    """A collective. All ranks take the same options: one that captured graphs alone would wait for the others."""
    on_gpu = ctx.gather(is_on_gpu(ctx))
    speed = Speed(sft.padding, sft.labelled_logits, FlopCount.of(model), all(on_gpu))
    if sft.padding == "packed" or sft.labelled_logits:
        is_exact = ctx.dtype == torch.float32 and not ctx.precision.tf32
        trials = Trials(model.eval(), tolerance=1e-3 if is_exact else 0.05)
        if sft.labelled_logits and (obstacle := on_any_rank(ctx, trials.labelled_logits())):
            speed.labelled_logits = False
            fall_back(sft, ctx, "workload.labelled_logits=true", obstacle, "computes all logits")
        if sft.padding == "packed" and (obstacle := on_any_rank(ctx, trials.packing(sft.max_seq_length))):
            trials.undo_packing()
            speed.padding = "longest"
            fall_back(sft, ctx, "workload.padding=packed", obstacle, "pads to each batch's longest")
        speed.changes_its_weights = trials.have_changed_weights()
    if sft.share_prefix:
        obstacle = trials.shared_prefix() if speed.padding == "packed" else "it needs workload.padding=packed"
        obstacle = on_any_rank(ctx, obstacle)
        speed.shares_prefix = obstacle is None
        if obstacle:
            fall_back(sft, ctx, "workload.share_prefix=true", obstacle, "computes every example whole")
    if sft.cuda_graphs and any(on_gpu):
        obstacle = obstacle_to_graphs(ctx.job, speed.padding) if speed.on_gpus else "not every rank has a GPU"
        with Numerics(ctx).autocast():
            obstacle = obstacle or on_any_rank(ctx, trials.capture())
        if obstacle:
            fall_back(sft, ctx, "workload.cuda_graphs=true", obstacle, "launches its kernels one by one")
        else:
            speed.graphs = GraphedLoss(ctx, speed.loss)
    ctx.add_info(padding=speed.padding, logits="labelled" if speed.labelled_logits else "all")
    return speed


def is_on_gpu(ctx: Context) -> bool:
    return ctx.device.type == "cuda"


def on_any_rank(ctx: Context, obstacle: str | None) -> str | None:
    """A collective: the first obstacle that any rank has met."""
    obstacles = ctx.gather(obstacle)
    first = next(filter(None, obstacles), None)
    if first is None or all(obstacles):
        return first
    return f"on {ranks_phrase([rank for rank, each in enumerate(obstacles) if each == first])}, {first}"


def obstacle_to_graphs(job: Job, padding: str) -> str | None:
    """What rules them out, whatever the model."""
    if padding != "packed":
        return "only packed batches have few enough sizes"
    if is_sharded(job):
        return f"a graph needs weights and gradients that stay in place, and strategy={job.strategy.name} moves them"
    if job.activation_checkpointing:
        return "activation_checkpointing=true saves the random state in each block, which a graph cannot"
    if job.comm_hook == "powersgd" and (job.checkpoint_every or job.resume_from):
        return "a checkpoint holds PowerSGD's error for each bucket, and graphs would arrange the buckets differently"
    return None


def fall_back(sft: Sft, ctx: Context, option: str, obstacle: str, instead: str) -> None:
    ctx.add_note(f"workload.model={sft.model} cannot take {option}: {obstacle.rstrip('.')}. The job {instead}.")
