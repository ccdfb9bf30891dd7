"""eval_order and eval: what Trainer gathers from the ranks when it evaluates."""

import itertools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor

from ddp_lab.core.phrases import name_some
from ddp_lab.core.runs.records import Check
from ddp_lab.workloads.trainer import toys
from ddp_lab.workloads.trainer.bench import Bench, Conformance, Control, Verdict, greatest

_ROWS = 2  # per rank and batch
_METRIC_LIMIT = 1e-5

_PADDED = Control("the last batch's padding kept", needs_peers=True)
_REVERSED = Control("batches gathered in reverse")
_UNGATHERED = Control("each rank's own rows only", needs_peers=True)


class _Echo(torch.nn.Module):
    """Predicts each sample's own number."""

    def __init__(self) -> None:
        super().__init__()
        self.zero = torch.nn.Parameter(torch.zeros(()))

    def forward(self, input_ids: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.zero * 1, input_ids


def eval_order(bench: Bench, control: Control | None) -> Verdict:
    world = bench.ctx.world_size
    sizes = sorted({1, max(1, world - 1), world + 1, 2 * _ROWS * world, 5 * _ROWS * world + 1})
    evaluated: list[Any] = []

    def remember(prediction: Any) -> dict[str, float]:
        evaluated.append(prediction)
        return {}

    wrong, cases = [], 0
    for accumulation in (None, 2):
        arguments = {"per_device_eval_batch_size": _ROWS, "eval_accumulation_steps": accumulation}
        trainer = bench.trainer(_Echo(), arguments, compute_metrics=remember)
        for size, method in itertools.product(sizes, ("evaluate", "predict")):
            rows = [{"input_ids": torch.tensor([index]), "labels": torch.tensor([index])} for index in range(size)]
            _break_gathering(trainer, control)
            evaluated.clear()
            returned = getattr(trainer, method)(rows)
            outputs = evaluated[0] if method == "evaluate" else returned
            cases += 1
            for found in (outputs.predictions.ravel().tolist(), outputs.label_ids.ravel().tolist()):
                if found != list(range(size)):
                    how = " with accumulation" if accumulation else ""
                    wrong.append(f"{method} of {size}{how} gave [{name_some(list(map(str, found)), 8)}]")
                    break
    wrong = max(bench.gather(wrong), key=len)
    return Verdict(
        not wrong,
        f"{len(wrong)} of {cases} calls of evaluate and predict lost, repeated or moved a sample (limit 0), at sizes "
        f"{', '.join(map(str, sizes))}, with and without accumulation{f': {wrong[0]}' if wrong else ''}.",
    )


def eval_metrics(bench: Bench, control: Control | None) -> Verdict:
    ctx = bench.ctx
    model = toys.language_model(ctx.job.seed).eval()
    trainer = bench.trainer(
        model,
        {"per_device_eval_batch_size": _ROWS},
        compute_metrics=lambda outputs: _metrics(outputs.predictions, outputs.label_ids),
    )

    def evaluate(size: int) -> tuple[dict[str, float], Tensor, Tensor]:
        """Trainer's metrics, one process's logits, and the tokens."""
        tokens = toys.random_tokens(size, ctx.job.seed)
        with torch.no_grad():
            logits = model(input_ids=tokens.to(ctx.device)).logits.cpu()
        _break_gathering(trainer, control)
        return trainer.evaluate([{"input_ids": row, "labels": row} for row in tokens]), logits, tokens

    # Both sizes leave a last batch to fill up. In the first, a rank's share of it is all padding or none.
    size = (5 * ctx.world_size + 1) * _ROWS
    whole_shares, split_share = evaluate(size), evaluate(size + 1)
    errors = [
        abs(found[f"eval_{name}"] - value)
        for found, logits, tokens in (whole_shares, split_share)
        for name, value in _metrics(logits, tokens).items()
    ]
    errors.append(abs(whole_shares[0]["eval_loss"] - _metrics(*whole_shares[1:])["cross_entropy"]))
    error = bench.worst(greatest(errors))
    detail = (
        f"A language model's accuracy and cross-entropy at {size} and {size + 1} rows, and its eval_loss at {size}, "
        f"differ from one process's by {error:.2g} (limit {_METRIC_LIMIT})."
    )
    if control is not None:
        return Verdict(error < _METRIC_LIMIT, detail, {"metric_error": error})
    padded_error, padded = _padded_loss(bench, *split_share)
    ratio, classifier = _classifier_loss(bench)
    metrics = {"metric_error": error, "padded_loss_error": padded_error, "classifier_loss_ratio": ratio}
    return Verdict(error < _METRIC_LIMIT, detail, metrics, beside=[padded, classifier])


def _padded_loss(bench: Bench, found: dict[str, float], logits: Tensor, tokens: Tensor) -> tuple[float, Check]:
    """Trainer's eval_loss where the last row shares a rank's batch with the first row, repeated as padding."""
    losses = [_metrics(*row)["cross_entropy"] for row in zip(logits.split(1), tokens.split(1), strict=True)]
    error = bench.worst(abs(found["eval_loss"] - fmean(losses)))
    with_padding = fmean([*losses[:-1], fmean([losses[-1], losses[0]])])
    is_known = bench.worst(abs(found["eval_loss"] - with_padding)) < _METRIC_LIMIT <= error
    detail = (
        f"Trainer's eval_loss at {len(losses)} rows differs from one process's by {error:.2g} (limit {_METRIC_LIMIT})."
    )
    if is_known:
        detail += (
            f" transformers {transformers.__version__} counts the repeated rows that fill up a rank's last batch. "
            "Compute the loss in compute_metrics, which gets none of them."
        )
    return error, Check("eval_padded_loss", error < _METRIC_LIMIT, detail, known_bug=is_known)


def _metrics(logits: Tensor | numpy.ndarray, labels: Tensor | numpy.ndarray) -> dict[str, float]:
    logits, labels = torch.as_tensor(logits)[:, :-1].flatten(0, 1).double(), torch.as_tensor(labels)[:, 1:].flatten()
    return {
        "accuracy": (logits.argmax(-1) == labels).double().mean().item(),
        "cross_entropy": torch.nn.functional.cross_entropy(logits, labels).item(),
    }


def _classifier_loss(bench: Bench) -> tuple[float, Check]:
    """Trainer's eval_loss over the model's own in one process, for a model whose loss takes no count of tokens."""
    ctx = bench.ctx
    model, tokens = toys.classifier(ctx.job.seed).eval(), toys.random_tokens(_ROWS * ctx.world_size, ctx.job.seed)
    rows = [{"input_ids": row, "labels": row[0] % toys.CLASSES} for row in tokens]
    found = bench.trainer(model, {"per_device_eval_batch_size": _ROWS}).evaluate(rows)["eval_loss"]
    with torch.no_grad():
        ratio = bench.worst(found / model(**toys.stacked(rows, ctx.device)).loss.item())
    is_right = abs(ratio - 1) < _METRIC_LIMIT
    is_known = not is_right and abs(ratio / ctx.world_size - 1) < _METRIC_LIMIT
    detail = f"Trainer's eval_loss of LlamaForSequenceClassification is {ratio:.6g} times one process's."
    if is_known:
        detail += (
            f" transformers {transformers.__version__} takes it for a model that divides by the labels of all ranks. "
            "With such a model, set model.accepts_loss_kwargs = False."
        )
    return ratio, Check("eval_classifier_loss", is_right, detail, known_bug=is_known)


def _break_gathering(trainer: Any, control: Control | None) -> None:
    """For the next evaluation only, after which Trainer puts its own function back."""
    broken: dict[Control, Callable[[Tensor], Tensor]] = {
        _PADDED: trainer.accelerator.gather,
        _REVERSED: lambda tensor: trainer.accelerator.gather_for_metrics(tensor).flip(0),
        _UNGATHERED: lambda tensor: tensor,
    }
    if control is not None:
        trainer.gather_function = broken[control]


EVAL_ORDER = Conformance("eval_order", eval_order, [_PADDED, _REVERSED])
EVAL = Conformance("eval", eval_metrics, [_PADDED, _UNGATHERED])
