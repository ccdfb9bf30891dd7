"""Runs the chosen checks, each with its controls, so that one that fails or raises leaves the others their say."""

import shutil
import time
import traceback
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from ddp_lab.core.phrases import counted
from ddp_lab.training.context import Context
from ddp_lab.workloads.trainer.bench import Bench, Conformance, Control, Verdict, variables
from ddp_lab.workloads.trainer.environment import ENVIRONMENT
from ddp_lab.workloads.trainer.evaluation import EVAL, EVAL_ORDER
from ddp_lab.workloads.trainer.gradients import GRAD_ACCUMULATION, LOSS_AVERAGING
from ddp_lab.workloads.trainer.log_levels import LOG_LEVEL
from ddp_lab.workloads.trainer.training import RESUME, TRAINING, require_precision
from ddp_lab.workloads.trainer.workers import WORKER_SEED

# resume comes last: only one rank saves, so it is the likeliest to raise on one rank alone.
CHECKS = (ENVIRONMENT, EVAL_ORDER, LOSS_AVERAGING, WORKER_SEED, LOG_LEVEL, TRAINING, GRAD_ACCUMULATION, EVAL, RESUME)
_PATIENCE_S = 10.0  # of a rank that met an exception, for the others to meet it too
_NOT_FOR_TRAINER = {"comm_hook": (None, "none"), "compile": (False,), "no_sync": (True,), "profile": (None, "none")}


class _Raised(Exception):
    """Every rank has left the attempt, and some by an exception."""


def run_checks(ctx: Context, chosen: str, controls_only: bool) -> None:
    checks = [check for check in CHECKS if chosen in ("all", check.name)]
    leader = ctx.once_per_node(lambda: ctx.rank)
    bench = Bench(ctx, ctx.files.folder / f"scratch_{leader}", leader)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if ignored := [key for key, idle in _NOT_FOR_TRAINER.items() if getattr(ctx.job, key) not in idle]:
        ctx.add_note(f"These keys are for the lab's own loop, and do nothing here: {', '.join(ignored)}.")
    # accelerate gives DDP the GPU that has the local rank's number, which ranks that share GPUs do not have.
    shares_gpus = ctx.device.type == "cuda" and ctx.local_world_size > torch.cuda.device_count()
    with variables({"ACCELERATE_BYPASS_DEVICE_MAP": "true"} if shares_gpus else {}):
        try:
            if TRAINING in checks or RESUME in checks:
                require_precision(bench)
            ctx.mark_progress()
            _Suite(bench, controls_only).run(checks)
        finally:
            if ctx.local_rank == 0:
                shutil.rmtree(bench.scratch, ignore_errors=True)


class _Suite:
    def __init__(self, bench: Bench, controls_only: bool) -> None:
        self._bench, self._ctx, self._controls_only = bench, bench.ctx, controls_only
        self._table: list[dict[str, Any]] = []
        self._attempts = 0

    def run(self, checks: Sequence[Conformance]) -> None:
        ctx = self._ctx
        for number, check in enumerate(checks):
            try:
                ctx.add_check(check.name, *self._judge(check))
            except _Raised as error:
                ctx.add_check(check.name, False, str(error))
            except Exception as error:
                # The other ranks wait in a collective that this one will never enter, so the group is lost.
                ctx.add_check(check.name, False, self._describe(error))
                for later in checks[number + 1 :]:
                    reason = f"Not run: {check.name} left the ranks out of step. Use workload.check={later.name}."
                    ctx.add_check(later.name, None, reason)
                raise

    def _judge(self, check: Conformance) -> tuple[bool | None, str]:
        controls = [control for control in check.controls if self._ctx.world_size > 1 or not control.needs_peers]
        if not controls:
            return None, "Not run: this shows only between ranks. Use world_size=2 or more."
        verdict = self._attempt(check, controls[0] if self._controls_only else None)
        self._ctx.add_metrics(**{f"{check.name}_{name}": value for name, value in verdict.metrics.items()})
        for other in verdict.beside:
            self._ctx.add_check(other.name, other.passed, other.detail, known_bug=other.known_bug)
        if self._controls_only:
            return verdict.passed, f"With {controls[0].name}: {verdict.detail}"
        if not verdict.passed:
            return False, verdict.detail
        missed = [control.name for control in controls if self._try_control(check, control).passed]
        if missed:
            return False, f"{verdict.detail} But the check is blind: it also passes with {', and with '.join(missed)}."
        return True, f"{verdict.detail} {counted(len(controls), 'control')} failed it."

    def _try_control(self, check: Conformance, control: Control) -> Verdict:
        try:
            verdict = self._attempt(check, control)
        except _Raised as error:  # which shows nothing of what the check can see
            raise _Raised(f"The control with {control.name} could not run. {error}") from None
        self._table.append({"check": check.name, "control": control.name, "caught": "NO" if verdict.passed else "yes"})
        self._ctx.add_table("controls", self._table)
        self._ctx.log.debug("%s with %s: %s", check.name, control.name, verdict.detail)
        return verdict

    def _attempt(self, check: Conformance, control: Control | None) -> Verdict:
        """The ranks meet afterwards at the store, since after an exception a collective might pair with any other."""
        ctx = self._ctx
        self._attempts += 1
        arrived, raised = f"trainer/{self._attempts}/arrived", f"trainer/{self._attempts}/raised"
        try:
            verdict = check.run(self._bench, control)
        except Exception as error:
            ctx.store.set(raised, self._describe(error))
            if not self._meet(arrived, _PATIENCE_S):
                raise
            traceback.print_exc()
        else:
            self._meet(arrived, float("inf"))
        if ctx.store.check([raised]):
            raise _Raised(ctx.store.get(raised).decode())
        return verdict

    def _meet(self, key: str, patience_s: float) -> bool:
        deadline, arrived = time.monotonic() + patience_s, self._ctx.store.add(key, 1)
        while arrived < self._ctx.world_size and time.monotonic() < deadline:
            time.sleep(0.002)
            arrived = self._ctx.store.add(key, 0)
        return arrived == self._ctx.world_size

    def _describe(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}".splitlines()[0]
        return f"Rank {self._ctx.rank} raised {text} (see {self._ctx.files.log.name})."
