"""log_level: which ranks log, in Trainer and in the lab."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ddp_lab.workloads.trainer import toys
from ddp_lab.workloads.trainer.bench import Bench, Conformance, Control, Verdict

_LINE = "Running training"
_LIKE_MAIN = Control("replicas at the main process's level", needs_peers=True)
_DEAF = Control("the levels ignored")


class _Counter(logging.Handler):
    lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.lines += _LINE in record.getMessage()


def log_level(bench: Bench, control: Control | None) -> Verdict:
    ctx, job = bench.ctx, bench.ctx.job
    replicas = ctx.world_size - 1
    # How often each rank should log the line. The first has Trainer's default for replicas.
    cases = {
        ("info", "warning"): [1] + [0] * replicas,
        ("debug", "debug"): [1] + [1] * replicas,
        ("error", "debug"): [0] + [1] * replicas,
        ("error", "error"): [0] + [0] * replicas,
    }
    found = {levels: _count_in_trainer(bench, *levels, control) for levels in cases}
    own = job.log_level, job.log_level_replica
    in_trainer = found[own] if own in found else _count_in_trainer(bench, *own, control)
    with _counting(ctx.log) as counter:
        ctx.log.info(_LINE)
    in_lab = bench.gather(counter.lines)

    counts = ", ".join(f"{sum(found[key])} at {'/'.join(key)} (must be {sum(cases[key])})" for key in cases)
    misplaced = found != cases and all(sum(found[key]) == sum(cases[key]) for key in cases)
    return Verdict(
        found == cases and in_lab == in_trainer,
        f"Opening lines by level/replica level: {counts}{', but from the wrong ranks' if misplaced else ''}. "
        f"At this job's {'/'.join(own)} the lab logs {sum(in_lab)} and Trainer {sum(in_trainer)}.",
    )


def _count_in_trainer(bench: Bench, level: str, replica_level: str, control: Control | None) -> list[int]:
    if control is not None:
        level, replica_level = (level, level) if control == _LIKE_MAIN else ("warning", "warning")
    seed = bench.ctx.job.seed
    arguments = {"max_steps": 1, "log_level": level, "log_level_replica": replica_level}
    with _counting(logging.getLogger("transformers")) as counter:
        rows = toys.counting_rows(bench.ctx.world_size, seed)
        bench.trainer(toys.language_model(seed), arguments, train_dataset=rows).train()
    return bench.gather(counter.lines)


@contextmanager
def _counting(logger: logging.Logger) -> Iterator[_Counter]:
    """Counts in place of printing, so that the rank's own log holds only what its own level lets through."""
    counter, before = _Counter(), (logger.handlers, logger.propagate, logger.level)
    logger.handlers, logger.propagate = [counter], False
    try:
        yield counter
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])


LOG_LEVEL = Conformance("log_level", log_level, [_LIKE_MAIN, _DEAF])
