"""The step time for any bucket size: the probe's, with its one bucket exchanged for the buckets of that size."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_lab.analysis.tuning.layout import Layout, layout
from ddp_lab.analysis.tuning.measurements import GroupBackward, Measurements
from ddp_lab.analysis.tuning.network import Network
from ddp_lab.analysis.tuning.timeline import Bucket, added_ms
from ddp_lab.core.job import ONE_BUCKET_MB
from ddp_lab.core.runs.probes import Cost

_SMALLEST_CAP_MB = 1 / 16


@dataclass(frozen=True)
class Prediction:
    bucket_cap_mb: float | None
    bucket_bytes: list[int]  # of all wrappers
    step_time_ms: float
    communication_ms: float  # what the reductions add to a step


@dataclass(frozen=True)
class Projection:
    world_size: int
    link_gbit_s: float | None  # None for the link that was measured
    default: Prediction
    best: Prediction


class Predictor:
    def __init__(self, measured: Measurements) -> None:
        self.measured, self.network = measured, measured.network
        # The probe's own reduction was timed in every step, and cannot have outlasted the backward pass.
        tail_ms = statistics.median(sum(backward.tail_ms for backward in step) for step in measured.steps)
        expected_ms = self._communication_ms(ONE_BUCKET_MB, self.network)
        if min(expected_ms, tail_ms) > 0 and not measured.probe.hook_timed:  # that is all that is known of the hook
            self.network = self.network.scaled(tail_ms / expected_ms)
        elif expected_ms > tail_ms > 0:
            self.network = self.network.scaled(tail_ms / expected_ms, max(cost.bytes for cost in self.network.costs))
        self._rest_ms = max(0.0, measured.step_time_ms - self._communication_ms(ONE_BUCKET_MB, self.network))

    def layouts(self, bucket_cap_mb: float | None) -> tuple[Layout, ...]:
        pairs = zip(self.measured.models, self.measured.arrivals, strict=True)
        return tuple(layout(model, arrival, bucket_cap_mb) for model, arrival in pairs)

    def sizes(self) -> list[float | None]:
        """The job's own size, and then one size for each other layout that doubling finds."""
        largest_mb = max(sum(g.bytes for g in model.gradients) for model in self.measured.models) / 2**20
        doubling = [_SMALLEST_CAP_MB]
        while doubling[-1] < largest_mb:
            doubling.append(doubling[-1] * 2)
        found: dict[tuple[Layout, ...], float | None] = {}
        # Of several sizes with one layout, the first is kept: the plainest.
        for size in (self.measured.bucket_cap_mb, None, 25.0, *sorted(doubling, key=lambda mb: max(mb, 1 / mb))):
            found.setdefault(self.layouts(size), size)
        return list(found.values())

    def predict(self, bucket_cap_mb: float | None, network: Network | None = None) -> Prediction:
        communication_ms = self._communication_ms(bucket_cap_mb, network or self.network)
        sizes = [
            sum(model.gradients[index].bytes for index in bucket)
            for model, buckets in zip(self.measured.models, self.layouts(bucket_cap_mb), strict=True)
            for bucket in buckets
        ]
        return Prediction(bucket_cap_mb, sizes, self._rest_ms + communication_ms, communication_ms)

    def project(self, world_size: int, link_gbit_s: float | None) -> Projection:
        network = self.network.projected(world_size, link_gbit_s)
        predictions = [self.predict(size, network) for size in self.sizes()]
        return Projection(world_size, link_gbit_s, predictions[0], min(predictions, key=lambda p: p.step_time_ms))

    def _communication_ms(self, bucket_cap_mb: float | None, network: Network) -> float:
        layouts, costs = self.layouts(bucket_cap_mb), []
        for model, buckets in zip(self.measured.models, layouts, strict=True):
            # A sparse gradient travels alone whatever the size, so it stays in the part of a step that is fixed.
            dense = [[model.gradients[i] for i in bucket if not model.gradients[i].sparse] for bucket in buckets]
            costs.append([network.cost(b[0].dtype if b else "", sum(g.bytes for g in b)) for b in dense])
        return statistics.median(
            sum(added_ms(self._buckets(b, layouts, costs), b.busy, self.measured.probe.on_gpu) for b in step)
            for step in self.measured.steps
        )

    def _buckets(
        self, backward: GroupBackward, layouts: Sequence[Layout], costs: Sequence[Sequence[Cost]]
    ) -> list[Bucket]:
        """Each wrapper issues its buckets in their order, even if a later one is ready first."""
        queues = []
        for n, model in enumerate(self.measured.models):
            ready, queued = backward.ready_ms[n], backward.queued_ms[n]
            queues.append(
                [
                    Bucket(max(ready[i] for i in bucket), max(queued[i] for i in bucket), cost, model.copies_back)
                    for bucket, cost in zip(layouts[n], costs[n], strict=True)
                    if ready and not (model.skips_unused and backward.unused[n].issuperset(bucket))
                ]
            )
        return list(heapq.merge(*queues, key=lambda bucket: bucket.ready_ms))
