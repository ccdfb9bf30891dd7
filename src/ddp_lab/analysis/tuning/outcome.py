"""All that `tune` concludes, from its folder alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddp_lab.analysis.compare.comparison import Question, compare
from ddp_lab.analysis.compare.groups import Group
from ddp_lab.analysis.compare.race import Race
from ddp_lab.analysis.metrics import TIME_PER_STEP
from ddp_lab.analysis.runs import is_number, read_runs
from ddp_lab.analysis.tuning.choice import Choice, Metrics, Size, choose, judge
from ddp_lab.analysis.tuning.measurements import read_measurements
from ddp_lab.analysis.tuning.prediction import Prediction, Predictor, Projection
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import ONE_BUCKET_MB
from ddp_lab.core.runs.folder import JOB_FILE, RunFolder
from ddp_lab.core.runs.records import FORMAT_VERSION

PROBE_FOLDER, CONFIRM_FOLDER = "probe", "confirm"
_WORLD_SIZES, _LINKS_GBIT_S = (8, 64), (10.0, 100.0)
_FAR_OFF_PERCENT = 25.0  # on a steady machine the prediction is nearer


@dataclass(frozen=True)
class Outcome:
    predictor: Predictor
    sizes: list[Size]  # the default first
    choice: Choice
    projections: list[Projection]
    notes: list[str]

    @property
    def override(self) -> str | None:
        """None to leave the job as it is."""
        size = self.choice.size
        return None if size is self.sizes[0] else f"bucket_cap_mb={cap_text(size.prediction.bucket_cap_mb)}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.choice.verdict,
            "bucket_cap_mb": self.choice.size.prediction.bucket_cap_mb,
            "override": self.override,
            "sizes": [
                {
                    "bucket_cap_mb": size.prediction.bucket_cap_mb,
                    "default": size is self.sizes[0],
                    "bucket_bytes": size.prediction.bucket_bytes,
                    "predicted_ms": size.prediction.step_time_ms,
                    "communication_ms": size.prediction.communication_ms,
                    "measured_ms": size.measured_ms,
                    "mean_ms": size.mean_ms,
                    "runs": size.runs,
                    "failed": size.failed,
                    "change_percent": size.change.percent if size.change else None,
                    "ci_percent": size.interval,
                }
                for size in self.sizes
            ],
            "projections": [
                {
                    "world_size": projection.world_size,
                    "link_gbit_s": projection.link_gbit_s,
                    "default_ms": projection.default.step_time_ms,
                    "best_bucket_cap_mb": projection.best.bucket_cap_mb,
                    "best_ms": projection.best.step_time_ms,
                }
                for projection in self.projections
            ],
            "notes": self.notes,
        }


def conclude_tuning(path: Path, world_sizes: Sequence[int] = (), links_gbit_s: Sequence[float] = ()) -> Outcome:
    """`path` is a folder of tune, finished or not, or a probe by itself."""
    probe = path if (path / JOB_FILE).exists() else path / PROBE_FOLDER
    if not (probe / JOB_FILE).exists():
        raise InvalidInput(f"{path} holds no probe. Give a folder of tune, or of a run with probe_buckets=true.")
    predictor = Predictor(read_measurements(RunFolder(probe)))
    notes = RunFolder(path).sandbox_notes()
    runs = _confirmed(path / CONFIRM_FOLDER, notes)
    sizes = judge([predictor.predict(size) for size in dict.fromkeys([*predictor.sizes(), *runs])], runs)
    if runs and (race := compare(Question([path / CONFIRM_FOLDER]), read_losses=False).race):
        sizes = [_as_raced(size, sizes[0], race) for size in sizes]

    if (error := sizes[0].error_percent) and abs(error) > _FAR_OFF_PERCENT:
        notes.append(
            f"The prediction for the default is off by {abs(error):.0f}%, perhaps because the machine's load changed "
            "after the probe. Trust only measured times, and not the projection."
        )

    network = predictor.network
    links = [None, *(links_gbit_s or _LINKS_GBIT_S)] if network.link_gbit_s else [None]
    worlds = dict.fromkeys([network.world_size, *(world_sizes or _WORLD_SIZES)])
    cases = [(world, link) for world in worlds for link in links if (world, link) != (network.world_size, None)]
    return Outcome(predictor, sizes, choose(sizes), [predictor.project(*c) for c in cases], notes + _caveats(predictor))


def best_few(predictor: Predictor, count: int) -> list[Prediction]:
    """The default, and the others that are worth running."""
    default, *others = (predictor.predict(size) for size in predictor.sizes())
    return [default, *sorted(others, key=lambda prediction: prediction.step_time_ms)[:count]]


def cap_text(bucket_cap_mb: float | None) -> str:
    return "null" if bucket_cap_mb is None else repr(float(bucket_cap_mb)).removesuffix(".0")


def _as_raced(size: Size, default: Size, race: Race[Group]) -> Size:
    """With the change and the standing that its rounds give it."""
    wanted = [default.prediction.bucket_cap_mb, size.prediction.bucket_cap_mb]
    for (one, other), moved in race.changes.items():
        if [group.runs[0].config.get("bucket_cap_mb") for group in (one, other)] == wanted:
            return replace(size, change=moved, lost=other in race.lost_to)
    return replace(size, change=None)


def _confirmed(path: Path, notes: list[str]) -> dict[float | None, list[Metrics | None]]:
    runs: dict[float | None, list[Metrics | None]] = defaultdict(list)
    for job in sorted(path.glob(f"*/{JOB_FILE}")):
        try:
            (run,), warnings = read_runs([job.parent])
        except InvalidInput as error:
            notes.append(str(error))
            continue
        notes += warnings
        size: Any = run.config.get("bucket_cap_mb")
        if run.result is None or run.status == "interrupted" or not (size is None or is_number(size)):
            continue
        if run.status != "passed":
            runs[size].append(None)
        elif {"step_time_ms_median", TIME_PER_STEP} <= run.result.metrics.keys():
            runs[size].append(run.result.metrics)
    return dict(runs)


def _caveats(predictor: Predictor) -> list[str]:
    probe, notes = predictor.measured.probe, []
    pairs = zip(probe.models, predictor.layouts(ONE_BUCKET_MB), strict=True)
    if any(model.rebuilt is not None and model.rebuilt != list(map(list, buckets)) for model, buckets in pairs):
        notes.append(
            "DDP's buckets in the probe are not those of the rule that tune follows. Trust only measured times."
        )
    if probe.compiled:
        notes.append(
            "torch.compile cuts its graph by the bucket size, which the prediction leaves out. "
            "Confirm more sizes with --best."
        )
    if not probe.hook_timed:
        notes.append(
            f"The comm hook {probe.hook} cannot be called outside DDP, so plain all-reduces were timed, "
            "and scaled to what it took in the probe."
        )
    if predictor.network.link_gbit_s is None and probe.costs:
        notes.append("How many bytes the comm hook sends is not known, so other links are not projected.")
    return notes
