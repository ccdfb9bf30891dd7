"""Takes chance and batch statistics out of a script's step, and notes the random numbers that it draws all the same."""

import functools
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from ddp_lab.core.frames import USER, calling_line, distance
from ddp_lab.recorder.imports import patch_module
from ddp_lab.recorder.verify.hashes import hash_of

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_OF_TORCH = "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal poisson"
_OF_TENSORS = "normal_ uniform_ bernoulli_ random_ exponential_ bernoulli multinomial"
_OF_PYTHON = "random uniform randint randrange choice choices sample gauss betavariate"
_OF_NUMPY = "rand randn randint random uniform normal choice permutation beta binomial"
_LOSS_SCALE = 2.0**10  # at torch's 2**16, an early update may overflow on one side only
_MOST_DRAWS = 256


def remove_chance() -> None:
    """Call before the script takes anything from torch."""
    for name in _DROPOUTS:
        setattr(functional, name, _no_dropout)
    attend, make_rnn = functional.scaled_dot_product_attention, nn.RNNBase.__init__

    def scaled_dot_product_attention(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kw: Any
    ) -> Tensor:
        return attend(query, key, value, attn_mask, 0.0, *args, **kw)

    @functools.wraps(make_rnn)
    def make_rnn_without_dropout(self: nn.RNNBase, *args: Any, **kwargs: Any) -> None:
        make_rnn(self, *args, **kwargs)
        self.dropout = 0.0

    functional.scaled_dot_product_attention = scaled_dot_product_attention
    nn.RNNBase.__init__ = make_rnn_without_dropout  # type: ignore[method-assign]
    _BatchNorm.forward = nn.SyncBatchNorm.forward = _frozen_batch_norm  # type: ignore[method-assign]
    make_scaler = torch.amp.GradScaler.__init__

    @functools.wraps(make_scaler)
    def make_modest_scaler(self: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
        make_scaler(self, *args, **kwargs)
        if self.is_enabled():
            self._init_scale = min(self._init_scale, _LOSS_SCALE)

    torch.amp.GradScaler.__init__ = make_modest_scaler  # type: ignore[method-assign]


def _no_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return input if inplace or not training or p == 0 else input.clone()  # the next operation may work in place


def _frozen_batch_norm(self: _BatchNorm, input: Tensor) -> Tensor:
    # Copies, since DDP overwrites the buffers before a second forward pass, and backward still needs them.
    like = next(each for each in (self.weight, self.running_mean, input) if each is not None)
    mean, variance = like.new_zeros(self.num_features), like.new_ones(self.num_features)
    if self.running_mean is not None and self.running_var is not None:
        mean, variance = mean.copy_(self.running_mean), variance.copy_(self.running_var)
    return functional.batch_norm(input, mean, variance, self.weight, self.bias, False, 0.0, self.eps)


def random_state() -> int:
    """A hash of the state of the global generators."""
    numpy = sys.modules.get("numpy.random")
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return hash_of([torch.get_rng_state(), on_gpu, hash(random.getstate()[1]), numpy and numpy.get_state()])


@contextmanager
def seeding() -> Iterator[Callable[[int], None]]:
    """Yields a function that seeds the host's global generators. Afterwards they go on as if nothing had been drawn."""
    numpy = sys.modules.get("numpy.random")
    of_torch, of_python, of_numpy = torch.get_rng_state(), random.getstate(), numpy and numpy.get_state()

    def seed(number: int) -> None:
        torch.default_generator.manual_seed(number)
        random.seed(number)
        if numpy:
            numpy.seed(number % 2**32)

    try:
        yield seed
    finally:
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        if numpy:
            numpy.set_state(of_numpy)


class Draws:
    """The line and a hash of each draw. Those that all ranks and the reference make alike do no harm."""

    def __init__(self) -> None:
        self.seen: list[tuple[str, int]] = []
        self.is_paused = self._is_watching = self.drew_shards = False
        patch_module("torch.distributed.tensor", self._see_shards)

    def _see_shards(self, module: ModuleType) -> None:
        def noting(name: str) -> Callable[..., Any]:
            def fill(*args: Any, **kwargs: Any) -> Any:
                self.drew_shards = True
                return getattr(Tensor, name)(*args, **kwargs)

            return fill

        for name in ("normal_", "uniform_"):
            setattr(module.DTensor, name, noting(name))

    def watch(self) -> None:
        if self._is_watching:
            return
        self._is_watching = True
        owners = [(torch, _OF_TORCH), (Tensor, _OF_TENSORS), (random, _OF_PYTHON)]
        for owner, names in [*owners, (sys.modules.get("numpy.random"), _OF_NUMPY)]:
            for name in names.split() if owner else ():
                setattr(owner, name, self._noting(getattr(owner, name), only_users=owner is random))

    def take(self) -> list[tuple[str, int]]:
        seen, self.seen = self.seen, []
        return seen

    def _noting(self, draw: Callable[..., Any], only_users: bool) -> Callable[..., Any]:
        @functools.wraps(draw)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = draw(*args, **kwargs)
            if torch.compiler.is_compiling() or self.is_paused or len(self.seen) >= _MOST_DRAWS:
                return result
            # Libraries use Python's generator for names and for pauses between retries.
            if not only_users or distance(sys._getframe(1).f_code.co_filename) == USER:
                self.seen.append((calling_line() or "an unknown line", hash_of(result)))
            return result

        return noted
