"""Goes through the updates in order, and says where the job first differs from its reference, if that can be told."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddp_lab.analysis.verify import differences, patterns
from ddp_lab.analysis.verify.batches import is_replayed, rows_of
from ddp_lab.analysis.verify.differences import Difference, median_of, norm
from ddp_lab.analysis.verify.patterns import SAME_BATCH, Pattern
from ddp_lab.analysis.verify.rates import compare_rates
from ddp_lab.analysis.verify.sides import Quantity, Side
from ddp_lab.core.agreement import describe, percent
from ddp_lab.core.phrases import counted, name_some, ranks_phrase
from ddp_lab.core.runs.records import Finding

KIND = "differs_from_reference"
_TOO_NOISY = 0.5  # a limit beyond which agreement would say nothing
_SLIGHT = 0.03  # an error that a kink, such as a ReLU's, can make of one rounding


@dataclass
class Verdict:
    """A finding, or an obstacle, or else the two sides agree."""

    finding: Finding | None = None
    obstacle: str | None = None
    agreement: str = ""
    updates: int = 0  # that agree
    is_slight: bool = False  # a second control should confirm the finding
    notes: list[str] = field(default_factory=list)
    gradients: list[Difference] = field(default_factory=list)


def obstacle_to(job: Side, reference: Side) -> str | None:
    """What can be told without a control."""
    for side, name in ((job, "job"), (reference, "reference")):
        if side.obstacle or not side.updates:
            return (
                f"The {name} cannot be compared, since {side.obstacle or 'no torch optimizer stepped on every rank'}."
            )
    theirs, ours = (
        {name: shard.shape for update in side.updates for name, shard in update.parameters.items()}
        for side in (job, reference)
    )
    trained = dict.fromkeys(name for side in (job, reference) for update in side.updates for name in update.trained)
    if other := [name for name in trained if theirs.get(name) != ours.get(name)]:
        shapes = [side.get(other[0], "missing") for side in (theirs, ours)]
        return (
            f"The two sides train other parameters: {other[0]} is {shapes[0]} in the job, and {shapes[1]} in the "
            "reference. A model that is split by hand can be compared only with one that is split alike."
        )
    return None


def judge(job: Side, reference: Side, controls: Sequence[Side], is_chosen: bool = False) -> Verdict:
    """`is_chosen`: the user has given the reference its own arguments or interpreter."""
    return _Judge(job, reference, controls, is_chosen).verdict()


class _Judge:
    def __init__(self, job: Side, reference: Side, controls: Sequence[Side], is_chosen: bool) -> None:
        self._job, self._reference, self._is_chosen = job, reference, is_chosen
        self._whose = "one rank's" if reference.world_size == 1 and not is_chosen else "the reference's"
        self._before = differences.of_weights(job, reference, controls)
        self._gradients = differences.of_gradients(job, reference, controls)
        self._changes = differences.of_changes(job, reference, controls, self._gradients)
        self._close = differences.few_roundings(job, reference)
        self._rates = compare_rates(job, reference, is_chosen)
        self._verdict = Verdict(notes=[self._rates.note] if self._rates.note else [], gradients=self._gradients)

    def verdict(self) -> Verdict:
        verdict = self._verdict
        for index, gradients in enumerate(self._gradients):
            if broken := self._not_finite(index):
                verdict.obstacle = broken
                return verdict
            if noise := self._noise(index):
                verdict.notes += [f"Only {counted(index, 'update')} could be compared. {noise}"] if index else []
                verdict.obstacle = None if index else noise
                break
            self._compare(index)
            if verdict.finding or verdict.obstacle:
                return verdict
            verdict.updates += 1
            if gradients.weighty and not verdict.agreement:
                verdict.agreement = describe(index, "gradients", gradients.errors, gradients.limits, self._whose)
        if self._rates.update is not None and self._rates.pattern:  # at an update whose gradients are too noisy
            self._find(self._rates.update, "learning_rate", self._rates.fact, self._rates.pattern)
            verdict.obstacle = None
        elif obstacle := verdict.obstacle or self._other_counts() or self._rates.fact or self._unseen():
            verdict.obstacle = obstacle
        elif not verdict.agreement:
            self._without_gradients()
        elif suspect := patterns.unequal_terms(self._job.updates[0], self._reference.updates[0]):
            verdict.notes.append(f"{suspect.fact} Here that changes the gradients by less than rounding could.")
        return verdict

    def _not_finite(self, index: int) -> str | None:
        aspects = ("weights", self._before), ("gradients", self._gradients), ("new weights", self._changes)
        for what, each in aspects:
            if not all(math.isfinite(norm(sketches)) for sketches in each[index].reference.values()):
                return f"At update {index}, the reference's own {what} are not finite. Mend that first."
        return None

    def _other_counts(self) -> str | None:
        theirs, ours = (max(step.update for step in side.all_steps()) + 1 for side in (self._job, self._reference))
        if len(self._gradients) == theirs == ours:
            return None
        return (
            f"The job made {counted(theirs, 'update')} and the reference {ours}, and only {len(self._gradients)} in "
            f"every run and on every rank. Those agree. {SAME_BATCH}, or give fewer steps."
        )

    def _unseen(self) -> str | None:
        """Parameters in which rounding would have hidden a fault, at every update."""
        hidden, seen = dict[str, float](), set[str]()
        for update, gradients in zip(self._reference.updates, self._gradients[: self._verdict.updates], strict=False):
            for name in gradients.above(self._close, update.sizes):
                if gradients.limits[name] <= _TOO_NOISY or gradients.errors[name] <= self._close:
                    seen.add(name)
                else:
                    hidden.setdefault(name, gradients.limits[name])
        if not (names := [name for name in hidden if name not in seen]):
            return None
        return (
            f"Two runs of the reference differ too much in the gradients of {name_some(names)}: the limit would be "
            f"{percent(hidden[names[0]])}. The others agree. Give the script fixed seeds, or verify it in fp32."
        )

    def _noise(self, index: int) -> str | None:
        before, gradients = self._before[index], self._gradients[index]
        if index == 0 and (unsteady := [name for name, limit in before.limits.items() if limit > _TOO_NOISY]):
            return f"Two runs of the reference start with other weights in {name_some(unsteady)}. Give it a fixed seed."
        is_close = median_of(gradients.errors) <= self._close
        if (limit := median_of(gradients.limits)) > _TOO_NOISY and not is_close:
            return self._chance(index, on_any_side=True) or (
                f"At update {index}, two runs of the reference differ too much for a comparison: the limit would be "
                f"{percent(limit)}. Give the script fixed seeds, or verify it in fp32."
            )
        return None

    def _compare(self, index: int) -> None:
        before, gradients, changes = self._before[index], self._gradients[index], self._changes[index]
        if before.names:
            self._weights_before(index, before)
        elif gradients.names and self._other_data(index):
            pass
        elif index == self._rates.update and self._rates.pattern:
            self._find(index, "learning_rate", self._rates.fact, self._rates.pattern)
        elif gradients.names:
            self._other_gradients(index, gradients)
        # Adam makes whole steps of a gradient that is only noise.
        elif names := [name for name in changes.names if name in gradients.weighty]:
            lost = [name for name in names if not changes.job[name].any()]
            pattern = patterns.never_updated(lost, "the optimizer leaves them as they are") if lost else Pattern(None)
            same = "The weights before, the gradients and the learning rate are the same, so the optimizer differs."
            self._differ(index, "weights", "changes to the weights", changes, pattern, [same])

    def _weights_before(self, index: int, before: Difference) -> None:
        update = self._job.updates[index]
        split = [name for name in before.names if _has_unlike_replicas(before, name)]
        if index:
            between = f"They were the same after update {index - 1}, so they were changed outside the optimizer."
            self._differ(index, "weights", "weights", before, Pattern(None), [between])
        elif split:
            advice = (
                "Seed all ranks alike before the model is built, or broadcast it. Only DDP's constructor does that."
            )
            fact = "The ranks' replicas differ from each other."
            self._differ(0, "initial_weights", "starting weights", before, Pattern(None, fact, advice))
        elif update.is_sharded(before.names[0]) and self._draws_its_own_shard():
            self._verdict.obstacle = (
                f"Each rank draws its own shard of {name_some(before.names)}, so the starting weights depend on the "
                "world size. Build the whole model from one seed before sharding it, or load it from a checkpoint."
            )
        else:
            self._differ(0, "initial_weights", "starting weights", before, Pattern(None))

    def _draws_its_own_shard(self) -> bool:
        firsts = [steps[0] for steps in self._job.updates[0].steps]
        return len({step.seed for step in firsts}) > 1 or any(step.drew_shards for step in firsts)

    def _other_data(self, index: int) -> bool:
        """Gradients that differ are no fault unless both sides had the same task. If they had not, say so."""
        verdict, job, reference = self._verdict, self._job.updates[index], self._reference.updates[index]
        theirs, ours = rows_of(job), rows_of(reference)
        if job.first.overflows != reference.first.overflows:
            verdict.obstacle = (
                f"Before update {index}, loss scaling skipped {counted(job.first.overflows, 'update')} in the job and "
                f"{reference.first.overflows} in the reference. Start with a lower loss scale."
            )
        elif (chance := self._chance(index)) and self._pattern(index).name != "scaled_by_world_size":
            verdict.obstacle = chance  # no draw makes every gradient just N times as large
        elif (theirs and theirs == ours) or is_replayed(self._job, self._reference, index):
            return False
        elif self._is_chosen and theirs & ours and rows_of(job, replicas_count=True).total() == ours.total():
            fact = (
                f"At update {index}, the global batch differs from the reference's: {(ours - theirs).total()} of the "
                f"reference's {ours.total()} rows are on no rank."
            )
            advice = "Check that the ranks' shares of the data neither overlap nor leave gaps, and are prepared alike."
            self._find(index, "data", fact, Pattern(None, "", advice))
        else:
            counts = f" ({theirs.total()} and {ours.total()} rows, {(theirs & ours).total()} in common)" * bool(theirs)
            verdict.obstacle = (
                f"At update {index}, the job and the reference had other batches{counts}. verify can hand on only "
                "what a DataLoader draws from a data set that is the same on all ranks, and no stream or hand-made "
                f"batch. {SAME_BATCH}."
            )
        return True

    def _chance(self, index: int, on_any_side: bool = False) -> str | None:
        ranks = [
            [tuple(draw) for step in steps if step.update <= index for draw in step.draws]
            for side in (self._job, self._reference)
            for steps in side.ranks
        ]
        pairs = [(ranks[0], other) for other in ranks]
        if self._job.world_size == self._reference.world_size:  # each rank may have its own seed
            pairs = list(zip(ranks, ranks[self._job.world_size :], strict=False))
        unlike = (draw for one, other in pairs for draw in (*one, *other) if draw not in one or draw not in other)
        draw = next(unlike, ranks[0][0] if on_any_side and ranks[0] else None)
        if draw is None:
            return None
        return (
            f"The script draws random numbers at {draw[0]}, and the reference gets other results. Turn that off while "
            "you verify, or draw them in the data set's __getitem__, which verify seeds for each sample."
        )

    def _pattern(self, index: int) -> Pattern:
        return patterns.of_gradients(self._gradients[index], self._job.updates[index], self._reference.updates[index])

    def _other_gradients(self, index: int, gradients: Difference) -> None:
        job, reference = self._job.updates[index], self._reference.updates[index]
        pattern = self._pattern(index)
        if pattern.name not in ("never_updated", "unequal_terms") and (size := self._fixed_batch_size()):
            self._verdict.obstacle = (
                f"A sum in the loss at {job.first.where} is divided by {size:g} in the reference, which looks like a "
                f"rank's batch size, though the reference's batch is larger. {SAME_BATCH}."
            )
            return
        same = "The weights, the batch and the learning rate are the same."
        if pattern.name is None and rows_of(job) != rows_of(reference):
            if chance := self._chance(index, on_any_side=True):  # as mixup, which pairs the rows of a rank's batch
                self._verdict.obstacle = chance
                return
            same = (
                "The weights, the samples and the learning rate are the same, but other rows go into the model. Unless "
                "that is padding or rounding, the script makes them from a rank's own batch or statistics."
            )
        self._differ(index, "gradient", "gradients", gradients, pattern, [same])

    def _fixed_batch_size(self) -> float | None:
        """A number in the reference's loss that is always a multiple of a rank's batch, and did not grow with that."""
        firsts = self._job.updates[0].first, self._reference.updates[0].first
        rows, own = (len(first.rows) // max(1, first.backwards) for first in firsts)
        if self._is_chosen or rows == own:  # the reference accumulates more, and its micro-batch is a rank's
            return None
        pairs = zip(self._job.of_optimizer(0), self._reference.of_optimizer(0), strict=False)
        for sizes in zip(*(zip(a.constants, b.constants, strict=False) for a, b in pairs), strict=False):
            if all(ours <= theirs and (ours % rows == 0 if rows > 1 else ours == rows) for theirs, ours in sizes):
                return sizes[0][1]
        return None

    def _without_gradients(self) -> None:
        first = self._job.updates[0]
        if first.parameters and not first.trained:
            pattern = patterns.never_updated(list(first.parameters), "the optimizer holds other tensors")
            self._find(0, "weights", "The optimizer trains none of the model's parameters, on either side.", pattern)
        else:
            self._verdict.obstacle = "No parameter had a gradient in these updates, so there was nothing to compare."

    def _differ(
        self, index: int, cause: str, what: str, difference: Difference, pattern: Pattern, facts: Sequence[str] = ()
    ) -> None:
        if cause == "weights" and (chance := self._chance(index)):  # as from an optimizer that adds noise
            self._verdict.obstacle = chance
            return
        names, errors, limits = difference.names, difference.errors, difference.limits
        worst = [f"{name}: {percent(errors[name])} (rounding explains {percent(limits[name])})" for name in names[:3]]
        ranks = self._ranks(index, difference, "gradient" if cause == "gradient" else "before")
        among = [f"It is right on the other ranks, and differs on {ranks_phrase(ranks)}."] if ranks else []
        message = describe(index, what, errors, limits, self._whose)
        self._find(index, cause, message, pattern, [*facts, *among, *worst], ranks)
        self._verdict.is_slight = errors[names[0]] < max(_SLIGHT, 2 * limits[names[0]])

    def _ranks(self, index: int, difference: Difference, quantity: Quantity) -> list[int]:
        """Those whose replica is wrong, if another's is right."""
        name, update = difference.names[0], self._job.updates[index]
        limit = difference.limits[name] * difference.scales[name]
        gaps = [norm(replica - difference.reference[name][0]) for replica in difference.job[name]]
        wrong = [replica for replica, gap in enumerate(gaps) if not gap <= limit]
        ranks = sorted({rank for replica in wrong for rank in update.ranks_of(name, quantity, replica)})
        return ranks if len(wrong) < len(gaps) else []

    def _find(
        self,
        index: int,
        cause: str,
        message: str,
        pattern: Pattern,
        facts: Sequence[str] = (),
        ranks: Sequence[int] = (),
    ) -> None:
        self._verdict.finding = Finding(
            KIND,
            "error",
            message,
            pattern.advice,
            list(ranks),
            step=index,
            where=self._job.updates[index].first.where if cause == "gradient" else None,
            cause=cause,
            evidence=list(filter(None, (pattern.fact, *facts))),
            pattern=pattern.name,
        )


def _has_unlike_replicas(difference: Difference, name: str) -> bool:
    replicas = difference.job[name]
    return norm(replicas - replicas[0]) > difference.limits[name] * difference.scales[name]
