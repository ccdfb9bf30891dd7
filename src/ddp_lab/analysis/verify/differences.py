"""How far the job is from its reference in each parameter, and how far rounding alone takes a control."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy

from ddp_lab.analysis.verify.sides import Side, Sketches, Update
from ddp_lab.core.agreement import LEAST_LIMIT, differing, floored_scales, relative_errors

# Of the weights "before" a later update, only what has changed since the last one is compared.
Aspect = Literal["before", "gradient", "change"]
_FEW_ROUNDINGS = 5
_MARGIN = 3.0  # from a control's distance to the limit
_FEW = 16  # elements, below which one control says little about a parameter
_MOST_DRIFT = 10.0
_UNLIKELY = 1e-4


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

    def above(self, share: float, sizes: dict[str, int]) -> list[str]:
        """The parameters whose elements are, on either side, more than this share of a typical one and not floored."""
        norms = {name: norm(sketches[0]) for name, sketches in self.reference.items()}
        typical = math.hypot(*norms.values()) / math.sqrt(max(1, sum(sizes[name] for name in norms)))
        return [
            name
            for name, own in norms.items()
            if max(own, norm(self.job[name])) >= max(self.scales[name], share * typical * math.sqrt(sizes[name]))
        ]

    def is_explained_by(self, factor: float, names: Sequence[str]) -> bool:
        return all(
            norm(self.job[name] / factor - self.reference[name][0]) <= self.limits[name] * self.scales[name]
            for name in names
        )


def norm(sketches: Sketches) -> float:
    """An estimate of the tensor's. Of several replicas, the largest."""
    found = float(numpy.sqrt(numpy.square(sketches).mean(axis=-1)).max())
    return found if math.isfinite(found) else math.inf


def median_of(values: dict[str, float]) -> float:
    return statistics.median(values.values()) if values else 0.0


def few_roundings(job: Side, reference: Side) -> float:
    """A relative error so small that it needs no control."""
    return max(LEAST_LIMIT, _FEW_ROUNDINGS * max(job.eps, reference.eps))


def of_weights(job: Side, reference: Side, controls: Sequence[Side]) -> list[Difference]:
    """As the next two, one for each update that all have made."""
    return _differences(job, reference, controls, "before")


def of_gradients(job: Side, reference: Side, controls: Sequence[Side]) -> list[Difference]:
    found, smooth = [], few_roundings(job, reference)
    for index, each in enumerate(_differences(job, reference, controls, "gradient")):
        # Rounding may have taken the job's weights further from the reference's than it took a control's.
        theirs, *others = (_drift(side.updates[index], reference.updates[index]) for side in (job, *controls))
        further = min(_MOST_DRIFT, max(1.0, theirs / max(others))) if index and max(others) else 1.0
        limits = {name: limit * further for name, limit in each.limits.items()}
        # A control crosses kinks, such as a ReLU's. A job with the reference's very outputs has crossed none.
        if _have_same_outputs(job.updates[index], reference.updates[index]) and median_of(each.errors) > smooth:
            limits = {name: min(limit, smooth) if limit < 1 else limit for name, limit in limits.items()}
        found.append(replace(each, limits=limits))
    return found


def of_changes(job: Side, reference: Side, controls: Sequence[Side], gradients: list[Difference]) -> list[Difference]:
    """Adam makes a whole step of a gradient's sign, and rounding turns the sign of some elements near zero."""
    found, worst = [], dict[str, float]()
    for index, each in enumerate(_differences(job, reference, controls, "change")):
        sizes, limits = job.updates[index].sizes | reference.updates[index].sizes, {}
        for name, limit in each.limits.items():
            worst[name] = max(worst.get(name, 0.0), gradients[index].errors[name])
            expected = sizes[name] * worst[name]  # of such elements, roughly
            turned = 4 * expected + 3 * (expected > _UNLIKELY)
            limits[name] = max(limit, _MARGIN * math.sqrt(turned / max(1, sizes[name])))
        found.append(replace(each, limits=limits))
    return found


def _differences(job: Side, reference: Side, controls: Sequence[Side], aspect: Aspect) -> list[Difference]:
    count = min(len(side.updates) for side in (job, reference, *controls))
    wanted = [
        {name: _sketches(reference, index, name, aspect) for name in _names(job, reference, index, aspect)}
        for index in range(count)
    ]
    noises = [  # the controls' distances, not yet relative
        {name: max(norm(_sketches(c, index, name, aspect) - own[0]) for c in controls) for name, own in each.items()}
        for index, each in enumerate(wanted)
    ]
    least = max(LEAST_LIMIT, 0.0 if aspect == "before" else max(job.eps, reference.eps))
    found, so_far = [], dict[str, float]()
    for index, (expected, noise) in enumerate(zip(wanted, noises, strict=True)):
        theirs, ours = job.updates[index], reference.updates[index]
        sizes = theirs.sizes | ours.sizes
        got = {name: _sketches(job, index, name, aspect) for name in expected}
        gaps = {name: norm(got[name] - expected[name][0]) - _storage(theirs, ours, name, aspect) for name in got}
        norms = {name: norm((ours.sketches(name, aspect) if aspect == "before" else expected[name])[0]) for name in got}
        if not any(norms.values()):  # the job's own values are the only measure
            norms = {name: norm(sketches) for name, sketches in got.items()}
        relative, scales = relative_errors(noise, norms, sizes), floored_scales(norms, sizes)
        typical, limits = median_of(relative), {}
        for name in got:
            spread = so_far[name] = max(relative[name], typical, so_far.get(name, 0.0))
            if sizes[name] < _FEW and aspect != "before":
                spread = max(spread, 2 * max(each.get(name, 0.0) for each in noises) / scales[name])
            limits[name] = max(least, _MARGIN * spread)
        found.append(Difference(got, expected, scales, relative_errors(gaps, norms, sizes), limits))
    return found


def _names(job: Side, reference: Side, index: int, aspect: Aspect) -> list[str]:
    theirs, ours = job.updates[index], reference.updates[index]
    if aspect != "before":
        return list(dict.fromkeys([*ours.trained, *theirs.trained]))
    shapes = {name: shard.shape for name, shard in theirs.parameters.items()}
    names = [name for name, shard in ours.parameters.items() if shapes.get(name) == shard.shape]
    earlier = set(job.updates[index - 1].trained) & set(reference.updates[index - 1].trained)
    return [name for name in names if index == 0 or name in earlier]


def _sketches(side: Side, index: int, name: str, aspect: Aspect) -> Sketches:
    update = side.updates[index]
    if aspect == "before" and index:
        return update.sketches(name, "before") - side.updates[index - 1].sketches(name, "after")
    return update.change(name) if aspect == "change" else update.sketches(name, aspect)


def _drift(update: Update, reference: Update) -> float:
    """The distance of the trained weights, all together."""
    names = (name for name in reference.trained if name in update.parameters)
    return math.hypot(
        *(norm(update.sketches(name, "before") - reference.sketches(name, "before")[0]) for name in names)
    )


def _have_same_outputs(job: Update, reference: Update) -> bool:
    theirs, ours = ({row for own in each.steps for step in own for row in step.outputs} for each in (job, reference))
    return bool(theirs) and theirs == ours


def _storage(job: Update, reference: Update, name: str, aspect: Aspect) -> float:
    """What a weight can lose by being kept in its dtype."""
    if aspect == "gradient":
        return 0.0
    eps = max(update.parameters[name].eps for update in (job, reference) if name in update.parameters)
    return eps / 2 * norm(reference.sketches(name, "before")[0])
