"""Prepares the examples once a node, and deals them out to the ranks."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_lab.context import Context
from ddp_lab.data.conversations import load_conversations
from ddp_lab.data.word_problems import word_problems
from ddp_lab.errors import InvalidInput
from ddp_lab.phrases import name_some
from ddp_lab.workload import Batch
from ddp_lab.workloads.sft import Sft
from ddp_lab.workloads.sft.examples import IGNORED, Example, tokenize
from ddp_lab.workloads.sft.models import load_config, load_tokenizer

_GENERATED_ROWS = 512


def load_batches(sft: Sft, ctx: Context) -> Iterable[Batch]:
    examples, pad_id = ctx.once_per_node(lambda: _prepare(sft, ctx))
    indices = deal(len(examples), sft.batch_size, ctx.rank, ctx.world_size, ctx.job.seed)
    length = sft.max_seq_length if sft.padding == "max_length" else None
    loader = DataLoader(
        examples,  # type: ignore[arg-type]
        batch_sampler=itertools.islice(indices, ctx.job.total_steps * ctx.job.grad_accum),
        collate_fn=functools.partial(collate, pad_id=pad_id, length=length),
        num_workers=sft.num_workers,
        pin_memory=ctx.device.type == "cuda",
    )  # type: ignore[var-annotated]
    return (Batch(data, **sizes) for data, sizes in loader)


def deal(rows: int, batch_size: int, rank: int, world_size: int, seed: int) -> Iterator[list[int]]:
    """This rank's micro-batches from one endless stream of shuffled epochs.

    The ranks take turns at the stream, so an update's global batch is the same however it is split
    between ranks and micro-steps. No row is dropped or repeated within an epoch.
    """
    generator = torch.Generator().manual_seed(seed)
    stream = itertools.chain.from_iterable(
        torch.randperm(rows, generator=generator).tolist() for _ in itertools.count()
    )
    while True:
        turn = list(itertools.islice(stream, batch_size * world_size))
        yield turn[rank * batch_size : (rank + 1) * batch_size]


def collate(
    examples: Sequence[Example], pad_id: int, length: int | None
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    lengths = [len(example.tokens) for example in examples]
    shape = (len(examples), length or max(lengths))
    input_ids, targets = torch.full(shape, pad_id), torch.full(shape, IGNORED)
    for row, example in enumerate(examples):
        input_ids[row, : lengths[row]] = torch.from_numpy(example.tokens)
        targets[row, : lengths[row]] = torch.from_numpy(example.targets)
    attention_mask = (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).long()
    sizes = {
        "samples": len(examples),
        "loss_terms": sum(example.label_count for example in examples),
        "tokens": sum(lengths),
        "padding_tokens": input_ids.numel() - sum(lengths),
    }
    return {"input_ids": input_ids, "attention_mask": attention_mask, "targets": targets}, sizes


def _prepare(sft: Sft, ctx: Context) -> tuple[list[Example], int]:
    if sft.dataset is None:
        conversations = word_problems(_GENERATED_ROWS, ctx.job.seed)
    else:
        conversations = load_conversations(
            sft.dataset,
            config=sft.dataset_config,
            split=sft.dataset_split,
            question_column=sft.question_column,
            answer_column=sft.answer_column,
            messages_column=sft.messages_column,
            local_files_only=sft.local_files_only,
        )
    tokenizer = load_tokenizer(sft)
    examples = tokenize(conversations, tokenizer, sft.max_seq_length)
    _check_fit(sft, examples)

    unlabelled = [row.where for row, example in zip(conversations, examples, strict=True) if not example.label_count]
    limit = f"workload.max_seq_length={sft.max_seq_length}"
    if len(unlabelled) == len(examples):
        raise InvalidInput(f"{limit} cuts every row off before its answer. Use a greater length.")
    if unlabelled:
        ctx.add_note(
            f"{limit} leaves {len(unlabelled)} of {len(examples)} rows with no label, and they are "
            f"left out: {name_some(unlabelled, 3)}."
        )
    ctx.add_info(dataset=sft.dataset or "generated word problems")
    ctx.add_metrics(
        dataset_rows=len(examples),
        truncated_rows=sum(example.truncated for example in examples),
        unlabelled_rows=len(unlabelled),
    )
    # Padding is masked, so where the tokenizer has no pad token any token will do.
    return [example for example in examples if example.label_count], tokenizer.pad_token_id or 0


def _check_fit(sft: Sft, examples: Sequence[Example]) -> None:
    """Either mistake would else end in an index error, and on a GPU in a device-side assert."""
    config = load_config(sft).get_text_config()
    highest = max(int(example.tokens.max()) for example in examples)
    if highest >= config.vocab_size:
        raise InvalidInput(
            f"The tokenizer gives token {highest}, but workload.model={sft.model} has only {config.vocab_size}. "
            "Use the model's own workload.tokenizer, or a larger shape."
        )
    longest = sft.max_seq_length if sft.padding == "max_length" else max(len(example.tokens) for example in examples)
    positions = getattr(config, "max_position_embeddings", None)
    if positions and longest > positions:
        raise InvalidInput(
            f"workload.max_seq_length={sft.max_seq_length} is more than the {positions} positions of "
            f"workload.model={sft.model}. Use {positions} or less."
        )
