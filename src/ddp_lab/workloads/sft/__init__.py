"""workload=sft: supervised fine-tuning of a causal language model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ddp_lab.core.schema import MAX_LEARNING_RATE, MAX_SIZE, MAX_STEPS, setting
from ddp_lab.training.batch import Batch
from ddp_lab.training.workload import TrainingWorkload
from ddp_lab.workloads.data.conversations import check_source
from ddp_lab.workloads.huggingface.names import check_model

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job
    from ddp_lab.training.context import Context
    from ddp_lab.training.hooks import Hooks


@dataclass
class Sft(TrainingWorkload):
    model: str = setting(
        "tiny",
        "A hub name or a folder; or, with random weights and no download, a config.json or one of "
        "the shapes tiny, smollm2-135m and qwen2.5-1.5b.",
    )
    random_weights: bool = setting(False, "Take only the shape of a hub model or a folder.")
    tokenizer: str | None = setting(None, "A hub name or a folder. Null is the model's, or for a bare shape bytes.")
    local_files_only: bool = setting(False, "Never ask the hub.")

    dataset: str | None = setting(
        None, "A hub data set, or a JSONL, JSON, CSV or Parquet file. Null generates word problems."
    )
    dataset_config: str | None = setting(None, "The hub data set's config.")
    dataset_split: str = setting("train", "The hub data set's split.")
    question_column: str = setting("question", "The column of prompts.")
    answer_column: str = setting("answer", "The column of answers.")
    messages_column: str | None = setting(None, "A column of chats instead. Null tries the two above, then messages.")

    batch_size: int = setting(2, "Examples per rank and micro-step.", at_least=1, at_most=MAX_SIZE)
    max_seq_length: int = setting(512, "Longer examples lose their end.", at_least=2, at_most=MAX_SIZE)
    num_workers: int = setting(0, "Data-loader processes per rank.", at_least=0, at_most=1024)
    learning_rate: float = setting(2e-5, "For AdamW.", above=0, at_most=MAX_LEARNING_RATE)
    log_every: int = setting(10, "Log every so many updates.", at_least=1, at_most=MAX_STEPS)

    padding: Literal["longest", "max_length", "packed"] = setting(
        "longest", "Pad to a batch's longest, or to max_length; packed lays its examples end to end, with none."
    )
    labelled_logits: bool = setting(True, "Compute logits only for the tokens that have a label.")
    fused_optimizer: bool = setting(True, "Use AdamW's fused kernel.")
    prefetch: bool = setting(True, "Prepare the next update's batches, and queue its work, while this one runs.")
    balance_tokens: bool = setting(False, "Deal each update's rows so that the ranks get about as many tokens.")
    share_prefix: bool = setting(False, "Compute the tokens that all examples begin with once in a packed batch.")
    cuda_graphs: bool = setting(False, "On a GPU, replay the passes of packed batches from CUDA graphs.")

    preload = ("ddp_lab.workloads.sft.batches", "ddp_lab.workloads.sft.compiling", "ddp_lab.workloads.sft.models")

    def check(self, job: Job) -> None:
        check_model(self.model, "workload.model")
        if self.tokenizer is not None:
            check_model(self.tokenizer, "workload.tokenizer")
        if self.dataset is not None:
            check_source(self.dataset)

    def build_model(self, ctx: Context) -> torch.nn.Module:
        from ddp_lab.workloads.sft.models import load_model
        from ddp_lab.workloads.sft.options import choose_speed

        model = load_model(self, ctx).to(ctx.device)
        self._speed = choose_speed(self, ctx, model)
        return model

    def build_on_meta(self, ctx: Context) -> tuple[torch.nn.Module, Iterable[tuple[str, torch.Tensor]]]:
        from ddp_lab.workloads.huggingface.streaming import as_stand_in
        from ddp_lab.workloads.sft.models import load_outline, stream_weights
        from ddp_lab.workloads.sft.options import choose_speed

        model = load_outline(self, ctx)

        def weights() -> Iterable[tuple[str, torch.Tensor]]:
            stand_in = as_stand_in(load_outline(self, ctx), ctx.device)
            self._speed = choose_speed(self, ctx, stand_in)
            model.set_attn_implementation(stand_in.config._attn_implementation)
            del stand_in
            yield from stream_weights(self, ctx)

        return model, weights()

    def compile_model(self, ctx: Context, model: torch.nn.Module) -> None:
        from ddp_lab.workloads.sft.compiling import compile_step

        compile_step(self, ctx, model, self._speed)

    def build_optimizer(self, ctx: Context, model: torch.nn.Module) -> torch.optim.Optimizer:
        from ddp_lab.training.optimizers import adamw
        from ddp_lab.workloads.sft.compiling import one_pass_adamw

        if self.fused_optimizer:
            self._speed.optimizer = one_pass_adamw(self, ctx, model, self._speed)
        return self._speed.optimizer or adamw(model, self.learning_rate, ctx.dtype, self.fused_optimizer)

    def batches(self, ctx: Context) -> Iterable[Batch]:
        from ddp_lab.workloads.sft.batches import load_batches

        return load_batches(self, ctx, self._speed)

    def prefetches(self) -> bool:
        return self.prefetch

    def loss(self, model: torch.nn.Module, data: Any) -> torch.Tensor:
        if self._speed.optimizer:
            self._speed.optimizer.refresh_rounded()
        return (self._speed.graphs or self._speed.loss)(model, data)

    def fills_buckets(self) -> bool:
        return self._speed.fills_buckets

    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        from ddp_lab.training.metrics.step_log import StepLog

        log, graphs = StepLog(ctx, self.log_every), self._speed.graphs
        return [log, graphs] if graphs else [log]
