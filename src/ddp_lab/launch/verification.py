"""The runs of one verification: the job, its reference, and a control that measures the rounding noise."""

from collections.abc import Callable
from dataclasses import replace

from ddp_lab.analysis.verify.batches import micro_batches_of, plan_replay
from ddp_lab.analysis.verify.result import with_verdict
from ddp_lab.analysis.verify.sides import Side, read_side
from ddp_lab.analysis.verify.verdict import Verdict, judge, obstacle_to
from ddp_lab.core.phrases import counted
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Exit, Finding, Result
from ddp_lab.core.runs.sketches import CONTROLS, REFERENCE, Replay

# Runs the script as the reference, in a new folder of that name inside the job's, and returns the ordinary result.
RunReference = Callable[[str, Replay], Result]
_LEAST_PERTURBATION = 1e-6  # a few of float32's last bits
_SHARE_OF_EPS = 1 / 8  # when such a weight is cast, it changes by as much as its rounding does, on average


class _NoVerdict(Exception):
    def __init__(self, obstacle: str, result: Result | None = None) -> None:
        self.obstacle, self.result = obstacle, result


class Verification:
    def __init__(self, folder: RunFolder, world_size: int, is_chosen: bool, run_reference: RunReference) -> None:
        """`world_size` is the reference's. `is_chosen`: the user has given it its own arguments or interpreter."""
        self._folder, self._world_size, self._is_chosen, self._run = folder, world_size, is_chosen, run_reference

    def conclude(self, result: Result) -> Result:
        """From the ordinary result of the job, which has run. One that hung or crashed keeps that."""
        result = self._with_verdict(result)
        result = replace(result, notes=[*result.notes, *self._folder.sandbox_notes()])
        self._folder.write_result(result)
        return result

    def _with_verdict(self, result: Result) -> Result:
        job = read_side(self._folder, result.world_size)
        if not _has_run(self._folder, result) or (result.status == "failed" and not job.updates):
            return result
        name = counted(self._world_size, "rank")
        self._folder.write_result(with_verdict(result, Verdict(obstacle="The reference has not finished."), name))
        try:
            result = with_verdict(result, self._compare(job), name)
        except _NoVerdict as stop:
            result = with_verdict(result, Verdict(obstacle=stop.obstacle), name)
            if stop.result and stop.result.status == "interrupted":
                result = replace(result, status="interrupted")
            elif stop.result:
                errors = [_of_reference(each) for each in stop.result.findings if each.severity == "error"]
                result = replace(result, findings=[*result.findings, *errors])
        return result

    def _compare(self, job: Side) -> Verdict:
        if obstacle := obstacle_to(job, job):
            raise _NoVerdict(obstacle)
        replay = plan_replay(job, self._world_size)
        reference = self._side(REFERENCE, replay, job)
        if replay.passes[0] and (own := micro_batches_of(reference)) != micro_batches_of(job):
            # It accumulates otherwise, which only a run could show.
            (self._folder.path / REFERENCE).rename(self._folder.path / f"{REFERENCE}-first")
            reference = self._side(REFERENCE, replay := plan_replay(job, self._world_size, own), job)
        share = max(_LEAST_PERTURBATION, _SHARE_OF_EPS * max(job.eps, reference.eps))
        controls = [self._side(CONTROLS[0], replace(replay, perturbation=share), job)]
        verdict = judge(job, reference, controls, self._is_chosen)
        if verdict.is_slight:  # if rounding has taken the job across a kink, one of the two controls crosses it too
            controls.append(self._side(CONTROLS[1], replace(replay, perturbation=-share), job))
            verdict = judge(job, reference, controls, self._is_chosen)
        return verdict

    def _side(self, name: str, replay: Replay, job: Side) -> Side:
        result = self._run(name, replay)
        folder = RunFolder(self._folder.path / name)
        side = read_side(folder, result.world_size)
        if not _has_run(folder, result):
            raise _NoVerdict(_why_it_failed(name, result, self._world_size), result)
        if result.world_size != self._world_size:
            raise _NoVerdict(
                f"The script starts {counted(result.world_size, 'rank')} by itself, where the reference should have "
                f"{self._world_size}. Give reference.args that make it start as many."
            )
        if obstacle := obstacle_to(job, side):
            raise _NoVerdict(obstacle)
        return side


def _has_run(folder: RunFolder, result: Result) -> bool:
    """To its end, though it may have failed for a silent fault."""
    exits = (folder.rank(rank).read(Exit) for rank in range(result.world_size))
    return result.status == "passed" or (result.status == "failed" and all(each and not each.code for each in exits))


def _why_it_failed(name: str, result: Result, world_size: int) -> str:
    if result.status == "interrupted":
        return f"The {name} was interrupted."
    if any(finding.cause == "out_of_memory" for finding in result.findings):
        return f"The global batch does not fit on {counted(world_size, 'rank')}. Use a larger reference.world_size."
    return (
        f"The script fails as the {name}, on {counted(world_size, 'rank')} with the global batch. "
        + (f"{result.error} " if result.error else "")
        + "If it needs more ranks or its batch size in its arguments, give reference.world_size or reference.args."
    )


def _of_reference(finding: Finding) -> Finding:
    return replace(finding, message=f"In the reference: {finding.message}")
