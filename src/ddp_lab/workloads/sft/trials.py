"""Tries a fast option on a model, against the plain padded pass. Each trial returns what stands in the way, if any.

transformers has hundreds of architectures and declares none of this, so asking the model itself is the only safe way.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from ddp_lab.distributed.nested import map_tensors
from ddp_lab.distributed.torch_private import version_of
from ddp_lab.workloads.huggingface.loading import first_line
from ddp_lab.workloads.sft import layouts
from ddp_lab.workloads.sft.attention import PACKED
from ddp_lab.workloads.sft.examples import IGNORED, Example
from ddp_lab.workloads.sft.loss import logits_of

_LENGTHS, _PREFIX = (7, 5), 2


class Trials:
    """The model must be in evaluation mode, so that it draws no random numbers."""

    def __init__(self, model: Any, tolerance: float) -> None:
        self._model, self._tolerance = model, tolerance
        self._attention = model.config._attn_implementation
        self._versions = list(map(version_of, model.parameters()))
        tokens = numpy.arange(1, 1 + sum(_LENGTHS), dtype=numpy.int32) % model.config.get_text_config().vocab_size
        tokens[_LENGTHS[0] :][:_PREFIX] = tokens[:_PREFIX]
        self._examples = [_example(own) for own in numpy.split(tokens, _LENGTHS[:1])]
        self._padded = layouts.padded(self._examples, pad_id=0, length=None)
        with torch.no_grad():
            self._plain = self._logits(self._padded)

    def labelled_logits(self) -> str | None:
        def attempt() -> str | None:
            data = layouts.labelled_only(self._padded)
            with torch.no_grad():
                return self._difference(self._logits(data), data["labelled"])

        return _obstacle(attempt)

    def packing(self, max_length: int) -> str | None:
        """Leaves the model with packed attention if nothing stands in the way."""
        model, config = self._model, self._model.config.get_text_config()
        # No trial of a few tokens would show these two.
        if getattr(config, "attention_chunk_size", None):
            return "it attends in chunks"
        if 0 < (window := getattr(config, "sliding_window", None) or 0) < max_length:
            return f"its attention window of {window} is shorter than workload.max_seq_length={max_length}"
        if not model.is_backend_compatible():
            return "transformers cannot replace its attention"
        if obstacle := _obstacle(self._pack):
            self.undo_packing()
        return obstacle

    def undo_packing(self) -> None:
        if self._model.config._attn_implementation != self._attention:
            self._model.set_attn_implementation(self._attention)

    def shared_prefix(self) -> str | None:
        """Of a model that has packed attention. It fails if an example's tokens reach its later ones by another way."""

        def attempt() -> str | None:
            data = layouts.packed(self._examples, prefix=_PREFIX)
            with torch.no_grad():
                return self._difference(self._logits(data), data["packing"].cells)

        return _obstacle(attempt)

    def capture(self) -> str | None:
        """Of a model that has packed attention. A failed capture cannot be undone, so this looks for what fails it."""
        inputs = self._inputs(layouts.packed(self._examples))

        def attempt() -> None:
            with _refusing_to_wait():
                torch.autograd.grad(logits_of(self._model, **inputs).sum(), trained, allow_unused=True)

        trained = [p for p in self._model.parameters() if p.requires_grad]
        obstacle = _obstacle(attempt)
        return "its pass makes the host wait for the GPU" if obstacle and "synchronizing" in obstacle else obstacle

    def have_changed_weights(self) -> bool:
        return list(map(version_of, self._model.parameters())) != self._versions

    def _pack(self) -> str | None:
        self._model.set_attn_implementation(PACKED)
        embedded: list[torch.Tensor] = []
        with self._model.get_input_embeddings().register_forward_hook(lambda _, _in, out: embedded.append(out)):
            logits = self._logits(layouts.packed(self._examples))
        # In any precision, the second example's gradient for the first one's tokens is exactly zero.
        (influence,) = torch.autograd.grad(logits[_LENGTHS[0] :].float().square().mean(), embedded[0])
        if influence[0, : _LENGTHS[0]].any():
            return "its layers carry one example's tokens into the next"
        return self._difference(logits.detach(), self._padded["attention_mask"].flatten().nonzero()[:, 0])

    def _logits(self, data: layouts.Data) -> torch.Tensor:
        return logits_of(self._model, **self._inputs(data))

    def _inputs(self, data: layouts.Data) -> layouts.Data:
        inputs = {name: value for name, value in data.items() if name != "targets"}
        return map_tensors(lambda tensor: tensor.to(self._model.device), inputs)

    def _difference(self, logits: torch.Tensor, places: torch.Tensor) -> str | None:
        expected = self._plain[places].float()
        if logits.shape != expected.shape:
            return "its logits do not come from its output embedding"
        error = float((logits.float() - expected).norm() / expected.norm())
        return None if error <= self._tolerance else f"its logits then differ by {error:.2g}"


def _example(tokens: NDArray[numpy.int32]) -> Example:
    targets = [*[IGNORED] * _PREFIX, *tokens[_PREFIX + 1 :], IGNORED]
    return Example(tokens, numpy.array(targets, numpy.int32), truncated=False)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _obstacle(attempt: Callable[[], str | None]) -> str | None:
    try:
        return attempt()
    except NotImplementedError as error:
        return str(error)
    except Exception as error:
        return f"it then raises {type(error).__name__}: {first_line(error)}"
