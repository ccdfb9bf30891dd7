"""What a workload knows of its rank, and how it reports."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from ddp_lab.core.runs.records import Check, Report

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job
    from ddp_lab.core.runs.folder import RankFiles
    from ddp_lab.training.hooks import Hooks
    from ddp_lab.training.precision import Precision

T = TypeVar("T")


@dataclass
class Context:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    device: torch.device
    dtype: torch.dtype  # of the weights
    job: Job
    log: logging.Logger

    # Internal.
    precision: Precision
    files: RankFiles
    store: torch.distributed.Store
    hooks: Sequence[Hooks] = ()
    on_progress: Callable[[], None] = lambda: None
    report: Report = field(default_factory=Report)
    _turns: int = 0

    def add_check(
        self, name: str, passed: bool | None, detail: str, step: int | None = None, *, known_bug: bool = False
    ) -> None:
        """Add an entry to the result's `checks`. False on any rank fails the job; None means not run.

        Internal: a failure that is a library's `known_bug` is shown as one, and does not fail the job.
        """
        self.report.checks.append(Check(name, None if passed is None else bool(passed), detail, step, known_bug))
        self.files.write(self.report)

    def add_metrics(self, **metrics: float) -> None:
        """Add numbers to the result's `metrics`. Where ranks give the same name, the lowest rank wins."""
        self.report.metrics.update(metrics)
        self.files.write(self.report)

    def add_info(self, **info: Any) -> None:
        """Add facts that are not measurements, such as the model's name, to the result's `info`."""
        self.report.info.update(info)
        self.files.write(self.report)

    def add_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Put a table into the summary and the result's `tables`. Where ranks give the same name, the lowest wins."""
        self.report.tables[name] = [dict(row) for row in rows]
        self.files.write(self.report)

    def add_note(self, note: str) -> None:
        """Tell the user something, in the summary and the result's `notes`."""
        self.log.info(note)
        self.report.notes.append(note)
        self.files.write(self.report)

    def mark_progress(self) -> None:
        """For a workload without the training loop: from the first call on, `hang_timeout_s` applies to this rank.

        Collectives count as progress by themselves. Call this now and then in long work that has none.
        """
        self.on_progress()

    def once_per_node(self, prepare: Callable[[], T]) -> T:
        """Run `prepare` on one rank of each node, and return its picklable result on all.

        All ranks must call this. They wait outside any collective, so a download may take longer
        than `timeout_s`.
        """
        import torch.distributed as dist

        on_one_node = self.local_world_size == self.world_size
        nodes = [] if on_one_node else ranks_by_node(self.gather((socket.gethostname(), self.local_rank)))
        first = 0 if on_one_node else next(node[0] for node in nodes if self.rank in node)
        box = [prepare() if self.rank == first else None]
        self.wait_for_all()
        group = None if on_one_node else dist.new_subgroups_by_enumeration(nodes)[0]
        dist.broadcast_object_list(box, src=first, group=group)
        return box[0]  # type: ignore[return-value]

    def gather(self, value: T) -> list[T]:
        """Internal: every rank's picklable value, on every rank. They wait for each other without a timeout."""
        import torch.distributed as dist

        self.wait_for_all()
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def wait_for_all(self) -> None:
        """A barrier without a timeout, for ranks that wait while another works alone."""
        self._turns += 1
        key = f"arrived/{self._turns}"
        arrived, pause_s = self.store.add(key, 1), 0.001
        while arrived < self.world_size:
            time.sleep(pause_s)
            arrived, pause_s = self.store.add(key, 0), min(0.1, pause_s * 1.3)


def ranks_by_node(places: Sequence[tuple[str, int]]) -> list[list[int]]:
    """From each rank's host and local rank. Nodes may be unequal or take ranks in turn, and may share a host."""
    nodes: list[list[int]] = []
    newest: dict[str, list[int]] = {}
    for rank, (host, local_rank) in enumerate(places):
        if local_rank == 0 or host not in newest:
            nodes.append([])
            newest[host] = nodes[-1]
        newest[host].append(rank)
    return nodes
