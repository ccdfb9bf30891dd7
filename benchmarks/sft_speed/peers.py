"""What users would run instead: a plain DDP loop, and transformers' Trainer. Each gets processes of its own."""

import itertools
import multiprocessing
import os
import resource
import time
from dataclasses import dataclass, field

import numpy
import torch
import torch.distributed as dist
import transformers
from work import Timing, Work

from ddp_lab.distributed.torch_private import around_compilations, tune_compiler_for_layers
from ddp_lab.workloads.data.conversations import load_conversations
from ddp_lab.workloads.sft.batches import deal
from ddp_lab.workloads.sft.examples import tokenize
from ddp_lab.workloads.sft.shapes import SHAPES

Row = dict[str, list[int]]
_PLAIN_WARMUP_STEPS = 2  # its batches all have one shape


def load_batches(work: Work) -> list[list[list[Row]]]:
    """For each rank and step, the rows that the lab deals to it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.tokenizer)
    examples = tokenize(load_conversations(work.dataset), tokenizer, work.max_length)
    rows = [
        {"input_ids": example.tokens.tolist(), "labels": numpy.roll(example.targets, 1).tolist()}
        for example in examples
        if example.label_count
    ]
    hands = (deal(len(rows), work.batch_size, rank, work.world_size, seed=0) for rank in range(work.world_size))
    steps = work.warmup_steps + work.steps
    return [[[rows[index] for index in batch] for batch in itertools.islice(hand, steps)] for hand in hands]


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._compilations = device, 0
        around_compilations(self._count, lambda: None)

    def start(self) -> None:
        self._compilations, self._began = 0, self._now()

    def stop(self, tokens: int) -> Timing:
        seconds = self._now() - self._began
        on_gpu = self._device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return Timing(seconds, tokens, peak, "compiled while timed" if self._compilations else "")

    def _count(self) -> None:
        self._compilations += 1

    def _now(self) -> float:
        if dist.is_initialized():
            dist.barrier()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


@dataclass(frozen=True)
class PlainLoop:
    """Rows padded to the full length, the model's own loss, and torch's defaults for DDP and AdamW."""

    def run(self, rank: int, work: Work, batches: list[list[Row]], folder: str) -> Timing:
        device = torch.device(work.device)
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=work.world_size)
        model = torch.nn.parallel.DistributedDataParallel(_build_model(work))
        optimizer = torch.optim.AdamW(model.parameters(), lr=work.learning_rate)
        collate = _padder(work, padding="max_length", max_length=work.max_length)
        stopwatch = Stopwatch(device)
        batches = batches[-work.steps - _PLAIN_WARMUP_STEPS :]
        for step, batch in enumerate([collate(rows).to(device) for rows in batches]):
            if step == _PLAIN_WARMUP_STEPS:
                stopwatch.start()
            with torch.autocast(device.type, torch.bfloat16, enabled=work.precision == "bf16_mixed"):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        timing = stopwatch.stop(_tokens(batches[-work.steps :]))
        del model, loss
        dist.destroy_process_group()
        return timing


@dataclass(frozen=True)
class Trainer:
    """Where in doubt, in its favour: no DDP, no clipping, no logging, and whole passes over the rows as its warm-up."""

    batching: str = "longest"  # or grouped, or flattened
    attention: str = "sdpa"
    arguments: dict[str, object] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    warmup_passes: int = 1  # CUDA graphs record a shape when they meet it again

    def run(self, rank: int, work: Work, batches: list[list[Row]], folder: str) -> Timing:
        os.environ.update(self.env)
        if self.arguments.get("torch_compile"):
            tune_compiler_for_layers()  # what spares the lab a second compilation spares it one too
        rows = [row for batch in batches[-work.steps :] for row in batch]
        if self.batching == "grouped":  # as group_by_length does with each 50 batches of a large data set
            rows.sort(key=lambda row: len(row["input_ids"]), reverse=True)
        is_flat = self.batching == "flattened"
        collate = transformers.DataCollatorWithFlattening() if is_flat else _padder(work, pad_to_multiple_of=8)
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=work.batch_size,
            learning_rate=work.learning_rate,
            bf16=work.precision == "bf16_mixed",
            use_cpu=work.device == "cpu",
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            optim="adamw_torch_fused",
            max_grad_norm=0,
            dataloader_num_workers=2,
            accelerator_config={"non_blocking": True},
            logging_nan_inf_filter=False,  # it makes the host wait in every step
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **self.arguments,
        )
        stopwatch, timings, warmup_steps = Stopwatch(torch.device(work.device)), [], self.warmup_passes * work.steps

        class Timer(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_others):
                if state.global_step == warmup_steps:
                    stopwatch.start()
                elif state.global_step == warmup_steps + work.steps:
                    timings.append(stopwatch.stop(_tokens([rows])))

        model, passes = _build_model(work, self.attention), rows * (self.warmup_passes + 1)
        trainer = transformers.Trainer(model, arguments, collate, train_dataset=passes, callbacks=[Timer()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return timings[0]


def run_rank(peer: PlainLoop | Trainer, rank: int, work: Work, batches: list[list[Row]], folder: str) -> Timing:
    multiprocessing.set_start_method("fork", force=True)  # for the loader's workers, as in a fresh interpreter
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // work.world_size))
    return peer.run(rank, work, batches, folder)


def _build_model(work: Work, attention: str = "sdpa") -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[work.model], use_cache=False)
    with torch.device(work.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=attention)


def _padder(work: Work, **options: object) -> transformers.DataCollatorForSeq2Seq:
    return transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(work.tokenizer), **options)


def _tokens(batches: list[list[Row]]) -> int:
    return sum(len(row["input_ids"]) for batch in batches for row in batch)
