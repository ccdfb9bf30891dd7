"""From the data to this rank's batch. Whatever is wrong with it, all ranks refuse together."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import counted
from ddp_lab.training.batch import Batch
from ddp_lab.training.context import Context
from ddp_lab.training.numerics import Numerics
from ddp_lab.workloads.data.charts import drawn_charts
from ddp_lab.workloads.data.image_questions import ImageQuestion, load_image_questions
from ddp_lab.workloads.data.verdicts import Filter
from ddp_lab.workloads.huggingface.loading import follow_log_level
from ddp_lab.workloads.vlm.assignment import assign, judge_skew
from ddp_lab.workloads.vlm.chunks import Chunk, default_chunk_size, encode, loss_terms
from ddp_lab.workloads.vlm.processors import load_processor, patch_counter, patches_in
from ddp_lab.workloads.vlm.settings import VlmSettings

T = TypeVar("T")
_LEAST_DRAWN_CHARTS = 16


@dataclass(frozen=True)
class Outline:
    """What the ranks tell each other of their shares."""

    patches: list[int]
    input_shape: str  # rows x tokens, for each chunk


@dataclass(frozen=True)
class Share:
    """One rank's rows."""

    rows: Sequence[ImageQuestion]
    patches: list[int]  # that the processor made of each row's image
    chunk_size: int
    batch: Batch  # its data is the chunks, on the device
    processor: Any

    @property
    def chunk_patches(self) -> list[int]:
        return [sum(part) for part in _in_chunks(self.patches, self.chunk_size)]

    @property
    def outline(self) -> Outline:
        shapes = ("x".join(map(str, chunk["input_ids"].shape)) for chunk in self.batch.data)
        return Outline(self.patches, " + ".join(shapes))

    def unchunked(self) -> Chunk:
        return encode(self.rows, self.processor)


@dataclass(frozen=True)
class _Plan:
    """For each rank, its rows and the patch counts that their images' headers promise."""

    rows: list[list[ImageQuestion]]
    patches: list[list[int]]


def prepare_share(vlm: VlmSettings, ctx: Context) -> Share:
    follow_log_level(ctx)
    plan = ctx.once_per_node(lambda: _attempt(lambda: _plan(vlm, ctx)))
    share = plan if isinstance(plan, InvalidInput) else _attempt(lambda: _encode(vlm, ctx, plan.rows[ctx.rank]))

    outcomes: list[Any] = [None] * ctx.world_size
    ctx.wait_for_all()  # large images take their time, which must not count against timeout_s
    dist.all_gather_object(outcomes, share if isinstance(share, InvalidInput) else share.outline)
    for outcome in outcomes:
        if isinstance(outcome, InvalidInput):
            raise outcome
    assert isinstance(plan, _Plan) and isinstance(share, Share)

    _describe(share, outcomes, ctx)
    ctx.add_check("patch_counts", *judge_counts(share.rows, plan.patches[ctx.rank], share.patches))
    if vlm.assignment == "skewed":
        holds, detail = judge_skew([outline.patches for outline in outcomes])
        ctx.add_check("rank_skew", holds, detail)
        if not holds:
            ctx.wait_for_all()  # the first rank to leave ends the others, and each has its report to write
            raise InvalidInput(
                f"workload.assignment=skewed needs a larger image on rank 0 than on any other. {detail} Give images "
                "of more unequal sizes, or lower world_size or workload.samples_per_rank."
            )
    return share


def judge_counts(rows: Sequence[ImageQuestion], promised: Sequence[int], made: Sequence[int]) -> tuple[bool, str]:
    for row, expected, found in zip(rows, promised, made, strict=True):
        if expected != found:
            return False, f"{row.where} was ranked with a patch count of {expected}, but the processor made {found}."
    return True, "The processor made as many patches as the images' headers promised."


def _attempt(work: Callable[[], T]) -> T | InvalidInput:
    try:
        return work()
    except InvalidInput as error:
        return error


def _plan(vlm: VlmSettings, ctx: Context) -> _Plan:
    count = patch_counter(load_processor(vlm).image_processor)
    rows = _load_rows(vlm, ctx)
    patches = [_count_patches(row, count) for row in rows]
    shares = assign(patches, vlm.assignment, ctx.world_size, vlm.samples_per_rank, ctx.job.seed)
    plan = _Plan([[rows[i] for i in share] for share in shares], [[patches[i] for i in share] for share in shares])
    if vlm.assignment == "text_only":
        plan.rows[-1] = [dataclasses.replace(row, picture=None) for row in plan.rows[-1]]
        plan.patches[-1] = [0] * vlm.samples_per_rank
    ctx.add_info(dataset=vlm.dataset or "drawn charts", assignment=vlm.assignment)
    ctx.add_metrics(dataset_rows=len(rows))
    return plan


def _count_patches(row: ImageQuestion, count: Callable[[int, int], int]) -> int:
    if row.picture is None:
        return 0
    width, height = row.picture.size()
    try:
        return count(width, height)
    except (ValueError, ArithmeticError) as error:
        raise InvalidInput(
            f"{row.where}: the model's processor refuses an image of {width} x {height} ({error}). Remove the row."
        ) from None


def _load_rows(vlm: VlmSettings, ctx: Context) -> list[ImageQuestion]:
    if vlm.dataset is None:
        return drawn_charts(max(_LEAST_DRAWN_CHARTS, 2 * ctx.world_size * vlm.samples_per_rank), ctx.job.seed)
    is_filtered = bool(vlm.filter_column or vlm.filter_file)
    data = load_image_questions(
        vlm.dataset,
        config=vlm.dataset_config,
        split=vlm.dataset_split,
        columns=(vlm.image_column, vlm.question_column, vlm.answer_column),
        keep=Filter(vlm.filter_column or "correct", vlm.filter_file, vlm.filter_key) if is_filtered else None,
        local_files_only=vlm.local_files_only,
    )
    if is_filtered:
        ctx.add_metrics(rejected_rows=data.rejected, unjudged_rows=data.unjudged)
    if data.unjudged:
        ctx.add_note(f"The filter leaves out {counted(data.unjudged, 'row')} on which it has no verdict.")
    return data.rows


def _encode(vlm: VlmSettings, ctx: Context, rows: list[ImageQuestion]) -> Share:
    processor, size = load_processor(vlm), vlm.chunk_size or default_chunk_size(rows)
    chunks = [encode(part, processor) for part in _in_chunks(rows, size)]
    # In a chunk of several, the processor pads each image to the most patches.
    singles = chunks if size == 1 else (encode([row], processor) for row in rows)
    patches = [patches_in(single["pixel_values"]) if "pixel_values" in single else 0 for single in singles]
    tokens = sum(int(chunk["attention_mask"].sum()) for chunk in chunks)
    batch = Batch(
        Numerics(ctx).place(chunks),  # once, or each micro-step would hold a copy on the GPU
        samples=len(rows),
        loss_terms=int(loss_terms(chunks, vlm.objective)),
        tokens=tokens,
        padding_tokens=sum(chunk["input_ids"].numel() for chunk in chunks) - tokens,
    )
    return Share(rows, patches, size, batch, processor)


def _describe(share: Share, outlines: Sequence[Outline], ctx: Context) -> None:
    chunking = {
        "default_chunk_size": default_chunk_size(share.rows),
        "chunk_size": share.chunk_size,
        "forwards_per_backward": len(share.batch.data),
    }
    ctx.log.info("  ".join(f"{name}={value}" for name, value in chunking.items()))
    for row, patches in zip(share.rows, share.patches, strict=True):
        ctx.files.add_row("rows", {"row": row.where, "patches": patches})
    if ctx.rank == 0:
        ranks = list(enumerate(outlines))
        ctx.add_info(
            **chunking,
            **{f"patches_rank{rank}": outline.patches for rank, outline in ranks},
            **{f"input_shape_rank{rank}": outline.input_shape for rank, outline in ranks},
        )
        ctx.add_metrics(**{f"max_patches_rank{rank}": max(outline.patches) for rank, outline in ranks})


def _in_chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
