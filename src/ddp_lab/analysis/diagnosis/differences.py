"""Says how two collectives that were paired differ, and what to change."""

import math
from dataclasses import dataclass, field
from itertools import takewhile

from ddp_lab.analysis.diagnosis.frameworks import framework
from ddp_lab.analysis.diagnosis.wording import at_line, collective
from ddp_lab.core.runs.events import Callers, Issue
from ddp_lab.core.runs.evidence import RankEvidence

_FRAMES_SHOWN = 4
_SAME_ORDER = "Call the same collectives in the same order on every rank; look for a branch that only some take."
_SAME_PASSES = (
    "A sharded model's forward pass is a collective, so every rank must run as many. Loop until all ranks are done "
    "(all-reduce a flag, as generate(synced_gpus=True) does), or fill up with stand-in passes."
)
_SAME_BACKWARDS = "Skip on all ranks together (all-reduce a flag first), or give this rank a stand-in batch."


@dataclass(frozen=True)
class Side:
    """One rank's collective, which stands for all ranks that agree with it."""

    name: str  # "rank 1" or "the others"
    rank: RankEvidence
    issue: Issue

    @property
    def frames(self) -> list[str]:
        stacks = self.rank.journal.all(Callers)
        return next((stack.frames for stack in stacks if stack.id == self.issue.callers), [])

    @property
    def runs_forward(self) -> bool:
        return _is_forward(self.issue)

    @property
    def repeats_forward(self) -> bool:
        """It has run that module's forward pass before, and no backward pass since."""
        issue = self.issue
        before = (each for each in reversed(self.of_group()) if each.seq < issue.seq)
        run = takewhile(lambda each: each.step == issue.step and not each.backward and each.role != "gradient", before)
        return self.runs_forward and any(each.module == issue.module for each in run)

    @property
    def is_within_forward(self) -> bool:
        """Its collective before this one was of a forward pass too, in the same step."""
        last = next((each for each in reversed(self.of_group()) if each.seq < self.issue.seq), None)
        return self.runs_forward and last is not None and last.step == self.issue.step and _is_forward(last)

    @property
    def is_habit(self) -> bool:
        """It made that call in the step before."""
        before = (each for each in self.of_group() if each.step == self.issue.step - 1)
        return any(_call(each) == _call(self.issue) for each in before)

    def of_group(self) -> list[Issue]:
        return [each for each in self.rank.journal.all(Issue) if each.group == self.issue.group]


@dataclass(frozen=True)
class Difference:
    message: str
    advice: str
    where: str | None
    evidence: list[str] = field(default_factory=list)


def _is_forward(issue: Issue) -> bool:
    return issue.module is not None and not issue.backward


def _call(issue: Issue) -> tuple[object, ...]:
    return issue.op, issue.module, issue.backward, issue.where


def describe(odd: Side, usual: Side, *, is_majority: bool) -> Difference:
    if difference := _in_modules(odd, usual, is_majority):
        return difference
    one, other = odd.issue, usual.issue
    parting = _parting_frames(odd, usual)
    is_same_call = not parting and (one.where == other.where or None in (one.where, other.where))
    consequence, advice = _in_calls(one, other, is_same_call)
    theirs = collective(other._replace(where=None) if is_majority else other, sized=True)
    message = f"{odd.name.capitalize()} called {collective(one, sized=True)} where {usual.name} called {theirs}"
    return Difference(f"{message}{consequence}.", advice, one.where, parting)


def _in_modules(odd: Side, usual: Side, is_majority: bool) -> Difference | None:
    """A framework issues its collectives as the model's modules run, so the ranks have run different ones."""
    one, other, who = odd.issue, usual.issue, odd.name.capitalize()
    if (one.module, one.backward) == (other.module, other.backward):
        return None
    ran, missed = f"{one.module}{at_line(one.where)}", f"{other.module}{at_line(other.where)}"
    went_on = f", and went on to the {collective(one)}."
    if odd.runs_forward and one.step > other.step and (other.backward or other.role == "gradient"):
        return Difference(f"{who} skipped the backward pass of step {other.step}{went_on}", _SAME_BACKWARDS, one.where)
    if usual.repeats_forward and not odd.repeats_forward:
        message = f"{who} ran fewer forward passes than {usual.name}: it did not call {missed} again{went_on}"
        return Difference(message, _SAME_PASSES, other.where)
    if odd.repeats_forward and not usual.repeats_forward:
        message = f"{who} ran more forward passes than {usual.name}: it called {ran} again, which met the "
        return Difference(f"{message}{collective(other)}.", _SAME_PASSES, one.where)
    if new := _new_call(odd, usual) or (None if is_majority else _new_call(usual, odd)):
        return new
    if one.module and other.module and (one.role, one.backward) == (other.role, other.backward):
        ahead, behind = _distance(odd, usual, other.module, one.module), _distance(odd, usual, one.module, other.module)
        has_skipped, has_added = ahead < behind, behind < ahead
    else:
        has_skipped, has_added = usual.runs_forward, odd.runs_forward
    advice = framework((one if one.module else other).framework).skipped_module
    if has_skipped:
        return Difference(
            f"{who} skipped {other.module}, which {usual.name} ran{at_line(other.where)}{went_on}", advice, other.where
        )
    if has_added and not is_majority:  # told from the other side, it is the more usual fault
        return _in_modules(usual, odd, True)
    if has_added:
        message = f"{who} ran {ran}, which {usual.name} skipped for the {collective(other)}."
        return Difference(message, advice, one.where)
    if one.module and other.module:
        return Difference(
            f"{who} was in the {collective(one)}, and {usual.name} in the {collective(other)}.", advice, one.where
        )
    return None


def _new_call(odd: Side, usual: Side) -> Difference | None:
    """One side goes on as in the step before, and the other has not skipped that call but made another first.

    It may save or evaluate alone. Or it left a module out earlier, where prefetching hid that.
    """
    if odd.is_habit or not usual.is_habit or usual.is_within_forward or not (odd.runs_forward or usual.runs_forward):
        return None
    one, other = odd.issue, usual.issue
    words = framework((one if one.module else other).framework)
    advice = words.lone_call if usual.runs_forward else words.skipped_module
    if not one.is_frameworks:  # it may be what follows the training loop
        advice += f" {words.uneven_batches}"
    message = f"{odd.name.capitalize()} called the {collective(one)}, unlike in the step before, where {usual.name}"
    return Difference(f"{message} went on as usual to the {collective(other)}.", advice, one.where)


def _distance(odd: Side, usual: Side, first: str, second: str) -> float:
    """The fewest modules by which either rank has ever come from one to the other, within a step."""
    least, kind = math.inf, (odd.issue.role, odd.issue.backward)
    for side in (odd, usual):
        start: tuple[int, int] | None = None
        for index, issue in enumerate(each for each in side.of_group() if (each.role, each.backward) == kind):
            if issue.module == first:
                start = index, issue.step
            elif issue.module == second and start and start[1] == issue.step:
                least = min(least, index - start[0])
    return least


def _parting_frames(odd: Side, usual: Side) -> list[str]:
    """Where both stand on one line of the user's code, as in trainer.fit, the first frames in which they differ."""
    ours, theirs = odd.frames, usual.frames
    if odd.issue.where != usual.issue.where or ours == theirs:
        return []
    if ours and theirs:
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False)))
        title, ours, theirs = "the stacks part here", _ends(ours[shared:]), _ends(theirs[shared:])
    elif odd.issue.is_frameworks or usual.issue.is_frameworks:  # a reduction of gradients has no stack of its own
        title, ours, theirs = "the call came from", ours[-_FRAMES_SHOWN:], theirs[-_FRAMES_SHOWN:]
    else:
        return []
    lines = [f"  {side.name}: {frame}" for side, frames in ((odd, ours), (usual, theirs)) for frame in frames]
    return [f"{title}, innermost last:", *lines]


def _ends(frames: list[str]) -> list[str]:
    """The first frames show which branch was taken, and the last what the collective is for."""
    return frames if len(frames) <= 2 * _FRAMES_SHOWN else [*frames[:_FRAMES_SHOWN], "...", *frames[-_FRAMES_SHOWN:]]


def _in_calls(one: Issue, other: Issue, is_same_call: bool) -> tuple[str, str]:
    """What follows from the mismatch, and what to change."""
    if own := [issue for issue in (one, other) if issue.is_frameworks]:
        words = framework(own[0].framework)
        if one.role == other.role:
            return "", words.unequal_gradients if one.role == "gradient" else words.unequal_sizes
        return "", words.lone_backward if all(issue.role == "gradient" for issue in own) else words.lone_call
    has_other_dtype = one.dtype != other.dtype
    if one.op.replace("recv", "send") != other.op.replace("recv", "send"):
        return "", _SAME_ORDER
    consequence = ", which gives wrong values if it completes" if has_other_dtype else ""
    if not is_same_call and "/" not in one.group:  # a send and its receive are never one call
        return consequence, _SAME_ORDER
    if has_other_dtype:
        return consequence, "Create the tensor with an explicit dtype on every rank."
    if one.argument != other.argument:
        return "", "Pass the same reduction and the same root on every rank."
    return "", "Pad the tensor to one shape on all ranks (exchange the sizes first), or use all_gather_object."
