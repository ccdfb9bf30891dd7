"""loss_averaging and grad_accumulation: Trainer's losses and gradients against a plain loop in one process."""

from collections.abc import Sequence
from typing import Any

import torch

from ddp_lab.workloads.huggingface.chat import IGNORED
from ddp_lab.workloads.trainer import toys
from ddp_lab.workloads.trainer.bench import Bench, Conformance, Control, Verdict, greatest
from ddp_lab.workloads.trainer.toys import Row, Trace

_LOSS_LIMIT, _GRADIENT_LIMIT = 0.005, 1e-4
_UNAVERAGED_GAP, _UNAVERAGED_SUM_LIMIT = 0.5, 0.1
_STEPS, _ROWS, _MICRO_STEPS = 6, 2, 4  # _ROWS is per rank and micro-step
_LEARNING_RATE = 0.01  # for SGD, which unlike Adam lets a wrongly scaled gradient show in the losses

_PER_RANK = Control("each rank's tokens averaged apart", needs_peers=True)
_PER_MICRO_BATCH = Control("each micro-batch's tokens averaged apart")


def loss_averaging(bench: Bench, control: Control | None) -> Verdict:
    rows = _lopsided_rows(bench)
    expected = _one_process(bench, rows)
    averaged = _train(bench, rows, average_tokens_across_devices=control is None)
    loss, gradient = _errors(bench, averaged, expected)
    unaveraged = _train(bench, rows, average_tokens_across_devices=False)
    gap = _errors(bench, unaveraged, expected)[0]
    sums = bench.worst(abs(sum(unaveraged.losses) / sum(expected.losses) - 1))
    return Verdict(
        loss < _LOSS_LIMIT and gradient < _GRADIENT_LIMIT and gap > _UNAVERAGED_GAP and sums <= _UNAVERAGED_SUM_LIMIT,
        f"Against one process, {_describe(loss, gradient)}. Without averaging across devices a loss differs by "
        f"{gap:.2g} (must exceed {_UNAVERAGED_GAP}) and their sum by {sums:.1%} (limit {_UNAVERAGED_SUM_LIMIT:.0%}).",
        {"loss_error": loss, "gradient_error": gradient},
    )


def grad_accumulation(bench: Bench, control: Control | None) -> Verdict:
    ctx = bench.ctx
    rows = toys.counting_rows(_STEPS * _MICRO_STEPS * _ROWS * ctx.world_size, ctx.job.seed)
    accumulated = _train(bench, rows, counts_tokens=control is None, gradient_accumulation_steps=_MICRO_STEPS)
    large = _train(bench, rows, per_device_train_batch_size=_ROWS * _MICRO_STEPS)
    errors = [_errors(bench, accumulated, expected) for expected in (large, _one_process(bench, rows))]
    loss, gradient = map(max, zip(*errors, strict=True))
    return Verdict(
        loss < _LOSS_LIMIT and gradient < _GRADIENT_LIMIT,
        f"{_MICRO_STEPS} micro-batches against the large batch, in Trainer and in one process: "
        f"{_describe(loss, gradient)}.",
        {"loss_error": loss, "gradient_error": gradient},
    )


def _describe(loss: float, gradient: float) -> str:
    return (
        f"losses differ by {loss:.2g} (limit {_LOSS_LIMIT}) and gradients by {gradient:.2g} (limit {_GRADIENT_LIMIT})"
    )


def _lopsided_rows(bench: Bench) -> list[Row]:
    """Even ranks get 31 labelled tokens a row, and odd ranks one.

    One side's labels are the tokens that the model finds likeliest, and the other's its least likely, and the sides
    swap at every step. So on any number of ranks the mean of their means is far off in each step, and right in sum.
    """
    ctx = bench.ctx
    index = torch.arange(_STEPS * ctx.world_size * _ROWS)
    step, rank = index // (ctx.world_size * _ROWS), index // _ROWS % ctx.world_size
    tokens = toys.random_tokens(len(index), ctx.job.seed)
    with torch.no_grad():
        logits = toys.language_model(ctx.job.seed)(input_ids=tokens).logits  # [rows, length, vocabulary]
    predicted = torch.where(((step + rank) % 2 == 0)[:, None], logits.argmax(-1), logits.argmin(-1))
    rows = toys.labelled(tokens, predicted.roll(1, dims=1), counts=torch.where(rank % 2 == 0, toys.LENGTH - 1, 1))
    return bench.gather(rows if ctx.rank == 0 else [])[0]  # another processor may break a near tie the other way


def _train(bench: Bench, rows: Sequence[Row], counts_tokens: bool = True, **arguments: Any) -> Trace:
    trace = Trace()
    common = {"max_steps": _STEPS, "per_device_train_batch_size": _ROWS, "train_sampling_strategy": "sequential"}
    common |= {"optim": "sgd", "learning_rate": _LEARNING_RATE}
    model = toys.language_model(bench.ctx.job.seed)
    if not counts_tokens:
        model.accepts_loss_kwargs = False
    bench.trainer(model, common | arguments, train_dataset=rows, callbacks=[trace]).train()
    return trace


def _one_process(bench: Bench, rows: Sequence[Row]) -> Trace:
    """Neither Trainer, DDP nor the model's own loss has a part in this."""
    model, trace = toys.language_model(bench.ctx.job.seed).to(bench.ctx.device), Trace()
    optimizer, size = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE), len(rows) // _STEPS
    for start in range(0, len(rows), size):
        batch = toys.stacked(rows[start : start + size], bench.ctx.device)
        logits, labels = model(input_ids=batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)
        loss.backward()
        trace.losses.append(loss.item())
        trace.gradients.append(toys.flat([p.grad for p in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    return trace


def _errors(bench: Bench, found: Trace, expected: Trace) -> tuple[float, float]:
    """Over all steps and ranks, the greatest difference of a loss and the greatest relative one of a gradient."""
    losses = [abs(one - other) for one, other in zip(found.losses, expected.losses, strict=True)]
    pairs = zip(found.gradients, expected.gradients, strict=True)
    gradients = [float((one - other).norm() / other.norm()) for one, other in pairs]
    return bench.worst(greatest(losses)), bench.worst(greatest(gradients))


LOSS_AVERAGING = Conformance("loss_averaging", loss_averaging, [_PER_RANK])
GRAD_ACCUMULATION = Conformance("grad_accumulation", grad_accumulation, [_PER_MICRO_BATCH])
