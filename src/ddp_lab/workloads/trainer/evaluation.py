"""eval_order and eval: what Trainer gathers from the ranks when it evaluates."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor

from ddp_lab.phrases import name_some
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

    def errors_at(size: int) -> dict[str, float]:
        tokens = toys.random_tokens(size, ctx.job.seed)
        with torch.no_grad():
            expected = _metrics(model(input_ids=tokens.to(ctx.device)).logits.cpu(), tokens)
        expected["loss"] = expected["cross_entropy"]
        _break_gathering(trainer, control)
        found = trainer.evaluate([{"input_ids": row, "labels": row} for row in tokens])
        return {name: bench.worst(abs(found[f"eval_{name}"] - value)) for name, value in expected.items()}

    # Both sizes leave a last batch to fill up. In the first, a rank's share of it is all padding or none.
    size = (5 * ctx.world_size + 1) * _ROWS
    whole_shares, split_share = errors_at(size), errors_at(size + 1)
    # Trainer gets one loss for a rank's share, and so has no way to take the padding out of it.
    padded = split_share.pop("loss")
    error = greatest([*whole_shares.values(), *split_share.values()])
    metrics = {"metric_error": error, "padded_loss_error": padded}
    detail = (
        f"A language model's accuracy and cross-entropy at {size} and {size + 1} rows, and its eval_loss at {size}, "
        f"differ from one process's by {error:.2g} (limit {_METRIC_LIMIT})."
    )
    if control is None:
        metrics["classifier_loss_ratio"] = ratio = _classifier_loss_ratio(bench)
        if padded > _METRIC_LIMIT:
            ctx.add_note(
                f"Trainer's own eval_loss is off by {padded:.2g} at {size + 1} rows, where repeated rows fill up a "
                "rank's last batch. What compute_metrics gets is free of them."
            )
        # Only the known fault is outside the verdict. Any other factor is a new one.
        if not any(abs(ratio / factor - 1) < _METRIC_LIMIT for factor in (1, ctx.world_size)):
            wrong = f"A classifier's eval_loss is {ratio:.6g} times one process's, not 1 or the number of ranks."
            return Verdict(False, f"{wrong} {detail}", metrics)
        if abs(ratio - 1) > _METRIC_LIMIT:
            ctx.add_note(
                f"transformers {transformers.__version__} gives LlamaForSequenceClassification {ratio:.3g} times one "
                "process's loss: Trainer takes it for a model that divides by the labels of all ranks. With such a "
                "model, set model.accepts_loss_kwargs = False."
            )
    return Verdict(error < _METRIC_LIMIT, detail, metrics)


def _metrics(logits: Tensor | numpy.ndarray, labels: Tensor | numpy.ndarray) -> dict[str, float]:
    logits, labels = torch.as_tensor(logits)[:, :-1].flatten(0, 1).double(), torch.as_tensor(labels)[:, 1:].flatten()
    return {
        "accuracy": (logits.argmax(-1) == labels).double().mean().item(),
        "cross_entropy": torch.nn.functional.cross_entropy(logits, labels).item(),
    }


def _classifier_loss_ratio(bench: Bench) -> float:
    """Trainer's eval_loss over the model's own in one process, for a model whose loss takes no count of tokens."""
    ctx = bench.ctx
    model, tokens = toys.classifier(ctx.job.seed).eval(), toys.random_tokens(_ROWS * ctx.world_size, ctx.job.seed)
    rows = [{"input_ids": row, "labels": row[0] % toys.CLASSES} for row in tokens]
    found = bench.trainer(model, {"per_device_eval_batch_size": _ROWS}).evaluate(rows)["eval_loss"]
    with torch.no_grad():
        return bench.worst(found / model(**toys.stacked(rows, ctx.device)).loss.item())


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
