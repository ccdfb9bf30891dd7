"""One round trip: is it right, and did all ranks take the fast path or all leave it?

Each rank checks itself, and a check fails if it does on any.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from ddp_lab.distributed.ulysses.all_to_all import Ulysses
from ddp_lab.distributed.ulysses.base_path import GATHER_HEADS, SCATTER_HEADS, all_to_all
from ddp_lab.workloads.ulysses.bench import Bench
from ddp_lab.workloads.ulysses.trial import Trial, trial_hooks


def run_trial(bench: Bench, trial: Trial) -> None:
    ctx = bench.ctx
    sent = bench.new_input(trial.sequence)
    with _construct(bench, trial) as ulysses:
        if trial.armed_at is not None:
            ulysses.scatter_heads(bench.new_input(trial.armed_at))
            ctx.add_check("armed_first", _is_in_use(ulysses), _state(bench, ulysses, f"at sequence {trial.armed_at}"))

        there = _exchange(bench, ulysses, ulysses.scatter_heads, sent)
        went_fast = _is_in_use(ulysses)
        back = _exchange(bench, ulysses, ulysses.gather_heads, there)
        # Only now, so that a result which the way back overwrote would show.
        _compare(
            bench,
            "equals_base",
            "the base path's, both ways",
            (there, all_to_all(sent, SCATTER_HEADS, bench.group)),
            (back, all_to_all(there, GATHER_HEADS, bench.group)),
        )
        _compare(bench, "round_trip", "the input", (back, sent))

        state = _state(bench, ulysses, "after the round trip")
        if trial.outcome == "all_armed":
            ctx.add_check("all_armed", went_fast and _is_in_use(ulysses), state)
            return
        ctx.add_check("all_unarmed", not ulysses.armed, state)

        clean = bench.new_input(trial.sequence)
        is_right = _same_bits(ulysses.scatter_heads(clean), all_to_all(clean, SCATTER_HEADS, bench.group))
        as_expected = _is_in_use(ulysses) if trial.outcome == "rearms" else not ulysses.armed
        when = "after a clean call" + ("" if is_right else ", whose result is wrong")
        ctx.add_check(trial.outcome, as_expected and is_right, _state(bench, ulysses, when))


def _construct(bench: Bench, trial: Trial) -> Ulysses:
    with ExitStack() as stack:
        for hooks in trial_hooks(bench.ctx):
            stack.enter_context(hooks.around_construction())
        return bench.new_ulysses(trial.fast_path)


def _exchange(bench: Bench, ulysses: Ulysses, way: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    with ExitStack() as stack:
        for hooks in trial_hooks(bench.ctx):
            tensor = stack.enter_context(hooks.around_exchange(ulysses, tensor))
        return way(tensor)


def _compare(bench: Bench, name: str, reference: str, *pairs: tuple[Tensor, Tensor]) -> None:
    passed = all(_same_bits(*pair) for pair in pairs)
    verdict = "bit for bit" if passed else f"on rank {bench.ctx.rank}, the result is not"
    bench.ctx.add_check(name, passed, f"{verdict} {reference}")


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


def _is_in_use(ulysses: Ulysses) -> bool:
    return ulysses.armed and ulysses.fallback_reason is None


def _state(bench: Bench, ulysses: Ulysses, when: str) -> str:
    reason = f" ({ulysses.fallback_reason})" if ulysses.fallback_reason else ""
    return f"rank {bench.ctx.rank} holds {'a' if ulysses.armed else 'no'} window {when}{reason}"
