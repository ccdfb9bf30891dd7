"""How far the job is from its reference in each parameter, and how far rounding alone takes a control."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy

from ddp_lab.analysis.verify.sides import Side, Sketches, Update
from ddp_lab.core.agreement import LEAST_LIMIT, differing, floored_scales, relative_errors

Aspect = Literal["before", "gradient", "change"]
_MARGIN = 3.0  # from a control's distance to the limit
FEW_ROUNDINGS = 5
_FEW = 16  # elements, below which one control says little about a parameter


@dataclass(frozen=True)
class Difference:
    """Of one aspect at one update. Errors and limits are relative to the reference's norm."""

    job: dict[str, Sketches]
    reference: dict[str, Sketches]
    scales: dict[str, float]
    errors: dict[str, float]
    limits: dict[str, float]

    @property
    def names(self) -> list[str]:
        return differing(self.errors, self.limits)

    @property
    def weighty(self) -> list[str]:
        """The parameters whose value in the reference is more than noise."""
        has_value = (name for name, scale in self.scales.items() if norm(self.reference[name][0]) >= scale > 1e-30)
        return [name for name in has_value if self.limits[name] < 1]

    def is_explained_by(self, factor: float, names: Sequence[str]) -> bool:
        return all(
            norm(self.job[name] / factor - self.reference[name][0]) <= self.limits[name] * self.scales[name]
            for name in names
        )


def norm(sketches: Sketches) -> float:
    """An estimate of the tensor's. Of several replicas, the largest."""
    return float(numpy.sqrt(numpy.square(sketches).mean(axis=-1)).max())


def differences(job: Side, reference: Side, controls: Sequence[Side], aspect: Aspect) -> list[Difference]:
    """One for each update that all have made."""
    count = min(len(side.updates) for side in (job, reference, *controls))
    noises: list[dict[str, float]] = []  # the controls' distances, not yet relative
    for index, ours in enumerate(reference.updates[:count]):
        names = _names(job.updates[index], ours, aspect)
        others = [control.updates[index] for control in controls]
        noises.append({name: max(_distance(other, ours, name, aspect) for other in others) for name in names})

    found, so_far = list[Difference](), dict[str, float]()
    for theirs, ours, noise in zip(job.updates, reference.updates, noises, strict=False):
        sizes = theirs.sizes | ours.sizes
        expected = {name: _sketches(ours, name, aspect) for name in noise}
        norms = {name: norm(sketches[0]) for name, sketches in expected.items()}
        gaps = {name: _distance(theirs, ours, name, aspect) - _storage(theirs, ours, name, aspect) for name in noise}
        # Where the reference has nothing at all, the job's own value is the measure.
        norms = norms if any(norms.values()) else {name: norm(_sketches(theirs, name, aspect)) for name in noise}
        relative = relative_errors(noise, norms, sizes)
        typical = median_of(relative)
        so_far |= {name: max(relative[name], typical, so_far.get(name, 0.0)) for name in noise}
        scales, limits = floored_scales(norms, sizes), {}
        for name in noise:
            spread = so_far[name]
            if sizes[name] < _FEW and (found or aspect != "before"):
                spread = max(spread, 2 * max(each.get(name, 0.0) for each in noises) / scales[name])
            limits[name] = max(LEAST_LIMIT, _MARGIN * spread, max(job.eps, reference.eps) * (aspect != "before"))
        got = {name: _sketches(theirs, name, aspect) for name in noise}
        errors = relative_errors(gaps, norms, sizes)
        # A control crosses kinks, such as a ReLU's. A job with the reference's very outputs has crossed none.
        smooth = max(LEAST_LIMIT, FEW_ROUNDINGS * max(job.eps, reference.eps))
        if aspect == "gradient" and _have_same_outputs(theirs, ours) and median_of(errors) > smooth:
            limits = {name: min(limit, smooth) if limit < 1 else limit for name, limit in limits.items()}
        found.append(Difference(got, expected, scales, errors, limits))
    return found


def median_of(values: dict[str, float]) -> float:
    return statistics.median(values.values()) if values else 0.0


def _have_same_outputs(job: Update, reference: Update) -> bool:
    theirs, ours = (
        {row for steps in each.steps for step in steps for row in step.outputs} for each in (job, reference)
    )
    return bool(theirs) and theirs == ours


def _names(job: Update, reference: Update, aspect: Aspect) -> list[str]:
    if aspect != "before":
        return list(dict.fromkeys([*reference.trained, *job.trained]))
    shapes = {name: shard.shape for name, shard in job.parameters.items()}
    return [name for name, shard in reference.parameters.items() if shapes.get(name) == shard.shape]


def _sketches(update: Update, name: str, aspect: Aspect) -> Sketches:
    return update.change(name) if aspect == "change" else update.sketches(name, aspect)


def _distance(update: Update, reference: Update, name: str, aspect: Aspect) -> float:
    distance = norm(_sketches(update, name, aspect) - _sketches(reference, name, aspect)[0])
    return distance if math.isfinite(distance) else math.inf


def _storage(job: Update, reference: Update, name: str, aspect: Aspect) -> float:
    """What a weight can lose by being kept in its dtype."""
    if aspect == "gradient":
        return 0.0
    eps = max(update.parameters[name].eps for update in (job, reference) if name in update.parameters)
    return eps / 2 * norm(reference.sketches(name, "before")[0])
