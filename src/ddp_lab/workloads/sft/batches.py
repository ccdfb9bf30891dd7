"""Prepares the examples once a node, and deals them out to the ranks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import name_some
from ddp_lab.training.batch import Batch
from ddp_lab.training.context import Context
from ddp_lab.workloads.data.conversations import load_conversations
from ddp_lab.workloads.data.word_problems import word_problems
from ddp_lab.workloads.sft import Sft, layouts
from ddp_lab.workloads.sft.examples import Example, common_prefix, tokenize
from ddp_lab.workloads.sft.fast.sizes import Ladder
from ddp_lab.workloads.sft.flops import FlopCount
from ddp_lab.workloads.sft.models import load_config, load_tokenizer
from ddp_lab.workloads.sft.options import Speed

_GENERATED_ROWS = 512


def load_batches(sft: Sft, ctx: Context, speed: Speed) -> Iterable[Batch]:
    examples, pad_id = ctx.once_per_node(lambda: _prepare(sft, ctx))
    prefix = common_prefix(examples) if speed.shares_prefix else 0
    if speed.shares_prefix:
        ctx.add_metrics(shared_prefix_tokens=prefix)
    ladder = Ladder(examples, sft.batch_size, prefix) if speed.graphs else None
    length = sft.max_seq_length if speed.padding == "max_length" else None
    collate = Collate(speed.padding == "packed", speed.labelled_logits, pad_id, length, ladder, prefix, speed.flops)
    if speed.graphs and ladder:
        one_of_each = {ladder.size_of_rows(rows): rows for rows in _own_rows(sft, ctx, examples)}
        speed.graphs.specimens = [collate([examples[row] for row in rows])[0] for rows in one_of_each.values()]
    loader = DataLoader(
        examples,  # type: ignore[arg-type]
        batch_sampler=_own_rows(sft, ctx, examples),
        collate_fn=collate,
        num_workers=sft.num_workers,
        pin_memory=ctx.device.type == "cuda",
    )  # type: ignore[var-annotated]
    # The loader draws a seed and forks its workers here, as the generator is made, and not on the input thread.
    return (Batch(data, **counts) for data, counts in loader)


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


def deal_by_tokens(
    lengths: NDArray[numpy.int64], batch_size: int, grad_accum: int, rank: int, world_size: int, seed: int
) -> Iterator[list[int]]:
    """The same rows for each update as `deal` gives, and as many to each rank, but about as many tokens too."""
    for update in deal(len(lengths), batch_size * grad_accum * world_size, 0, 1, seed):
        rows = numpy.array(update)
        tokens, own = numpy.zeros(world_size, numpy.int64), []
        # From the longest rows down, a row for each rank: the longer the row, the less its rank has so far.
        for turn in rows[numpy.argsort(-lengths[rows], kind="stable")].reshape(-1, world_size):
            dealt = turn[tokens.argsort(kind="stable").argsort()]
            tokens += lengths[dealt]
            own.append(int(dealt[rank]))
        yield from (own[micro_step::grad_accum] for micro_step in range(grad_accum))


@dataclass(frozen=True)
class Collate:
    is_packed: bool
    labelled_only: bool
    pad_id: int
    length: int | None  # of a padded row; None is the longest example's
    ladder: Ladder | None
    prefix: int = 0  # the tokens that packed examples share
    flops: FlopCount | None = None

    def __call__(self, examples: Sequence[Example]) -> tuple[layouts.Data, dict[str, int]]:
        size = self.ladder.size_of(examples) if self.ladder else None
        if size:
            data = layouts.filled(examples, size, self.prefix)
        elif self.is_packed:
            data = layouts.packed(examples, prefix=self.prefix)
        else:
            data = layouts.padded(examples, self.pad_id, self.length)
        lengths = [len(example.tokens) for example in examples]
        tokens, shared = sum(lengths), self.prefix * (len(examples) - 1)
        counts = {
            "samples": len(examples),
            "loss_terms": sum(example.label_count for example in examples),
            "tokens": tokens,
            "padding_tokens": data["input_ids"].numel() - (tokens - shared),
        }
        if self.prefix:
            counts["shared_tokens"] = shared
        if self.flops:
            logit_rows = counts["loss_terms"] if self.labelled_only else tokens - shared
            counts["flops"] = self.flops.of_batch(lengths, self.prefix, logit_rows)
        return layouts.labelled_only(data, size.labelled if size else None) if self.labelled_only else data, counts


def _own_rows(sft: Sft, ctx: Context, examples: Sequence[Example]) -> Iterator[list[int]]:
    """The rows of each of this rank's micro-batches, to the end of the job."""
    job = ctx.job
    if sft.balance_tokens:
        lengths = numpy.array([len(example.tokens) for example in examples])
        rows = deal_by_tokens(lengths, sft.batch_size, job.grad_accum, ctx.rank, ctx.world_size, job.seed)
    else:
        rows = deal(len(examples), sft.batch_size, ctx.rank, ctx.world_size, job.seed)
    return itertools.islice(rows, job.total_steps * job.grad_accum)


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
