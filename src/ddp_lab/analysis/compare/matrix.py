"""The pass/fail matrix of a conformance sweep, and whether its launchers gave the ranks the same world."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ddp_lab.analysis.compare.comparison import differing_keys
from ddp_lab.analysis.runs import Run
from ddp_lab.core.phrases import name_some
from ddp_lab.core.runs.records import Check
from ddp_lab.core.schema import show

Verdict = Literal["passed", "failed", "invalid", "unfinished", "known bug", "not checked", "unsupported"]
# The worst comes first, and stands for all runs that share a cell.
VERDICTS: tuple[Verdict, ...] = ("failed", "invalid", "unfinished", "known bug", "not checked", "unsupported", "passed")
_GRADIENT_CHECK = "gradient_matches"
_ENVIRONMENT_SOURCES = ("env_", "args_", "accelerator_", "trainer_")
_OF_ONE_LAUNCH = ("env_master_addr", "env_master_port")  # these must agree within a job only
_NO_AXIS = ("label", "repeat", "workload.check")


@dataclass(frozen=True)
class Cell:
    verdict: Verdict
    detail: str
    run: str


@dataclass(frozen=True)
class Row:
    values: dict[str, str]  # by config key
    cells: dict[str, Cell]  # by column; a combination that the sweep left out has none


@dataclass(frozen=True)
class Matrix:
    title: str
    keys: list[str]  # the config keys that tell the rows apart
    columns: list[str]
    rows: list[Row]
    checks: list[Check]  # across runs
    caveats: list[str]  # what a cell that passed does not say

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells.values()]

    @property
    def tally(self) -> str:
        counts = {verdict: sum(cell.verdict == verdict for cell in self.cells) for verdict in reversed(VERDICTS)}
        return ", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count) + "."

    @property
    def remarks(self) -> list[str]:
        """Why cells did not pass: each reason once, the worst first. Then the caveats."""
        runs: dict[str, dict[str, None]] = defaultdict(dict)
        for cell in sorted(self.cells, key=_badness):
            if cell.verdict != "passed":
                runs[f"{cell.verdict}: {cell.detail}"][cell.run] = None
        return [f"{reason} (run {name_some(list(names))})" for reason, names in runs.items()] + self.caveats

    @property
    def has_failed(self) -> bool:
        return any(cell.verdict == "failed" for cell in self.cells) or any(c.passed is False for c in self.checks)


def conformance_matrix(runs: Sequence[Run]) -> Matrix | None:
    """The matrix of runs of workload=trainer, or of an experiment named *_conformance. Other runs have none."""
    if runs and all(run.config.get("workload") == "trainer" for run in runs):
        keys = _axes(runs) or ["precision"]
        return _matrix("Checks of transformers.Trainer", runs, keys, _by_check, _launchers_agree(runs))
    if runs and all(_experiment(run).endswith("_conformance") for run in runs):
        keys = [key for key in _axes(runs) if key != "precision"] or ["workload"]
        return _matrix("The reduced gradient against one process's", runs, keys, _by_precision, [])
    return None


def _matrix(
    title: str, runs: Sequence[Run], keys: list[str], cells_of: Callable[[Run], dict[str, Cell]], checks: list[Check]
) -> Matrix:
    rows: dict[tuple[str, ...], Row] = {}
    for run in runs:
        values = {key: show(run.config.get(key)) for key in keys}
        row = rows.setdefault(tuple(values.values()), Row(values, {}))
        for column, cell in cells_of(run).items():
            row.cells[column] = min(row.cells.get(column, cell), cell, key=_badness)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row.cells))
    return Matrix(title, keys, columns, list(rows.values()), checks, _caveats(runs))


def _caveats(runs: Sequence[Run]) -> list[str]:
    found = []
    for run in runs:
        config = run.config
        if config.get("workload") == "trainer":
            found += run.result.notes if run.result else []
            continue
        if config.get("static_graph") and config.get("no_sync") and config.get("grad_accum", 1) != 1:
            found.append(
                "torch alone fails on static_graph with a first step under no_sync. The lab reduces that step."
            )
        if config.get("comm_hook") == "powersgd":
            found.append(
                "torch's own PowerSGD hangs on gloo with several buckets, and gives NaN after a step that left a "
                "layer unused. The lab's hook waits for each bucket there, and guards against the zeros."
            )
    return [f"note: {text}" for text in dict.fromkeys(found)]


def _by_precision(run: Run) -> dict[str, Cell]:
    cell = _of_job(run)
    if run.result and cell.verdict == "passed":
        absent = Check(_GRADIENT_CHECK, None, "The job compared no gradient. Use verify=true.")
        cell = _of_check(run, next((check for check in run.result.checks if check.name == _GRADIENT_CHECK), absent))
    return {str(run.config["precision"]): cell}


def _by_check(run: Run) -> dict[str, Cell]:
    cells = {check.name: _of_check(run, check) for check in run.result.checks} if run.result else {}
    job = _of_job(run)
    if job.verdict != "passed" and all(cell.verdict != "failed" for cell in cells.values()):
        cells[str(run.config.get("workload.check"))] = job  # it was refused, or it broke outside any check
    return cells


def _of_check(run: Run, check: Check) -> Cell:
    if check.known_bug:
        return Cell("known bug", check.detail, run.name)
    verdict: Verdict = "not checked" if check.passed is None else "passed" if check.passed else "failed"
    return Cell(verdict, check.detail, run.name)


def _of_job(run: Run) -> Cell:
    result = run.result
    if result is None or result.status == "interrupted":
        return Cell("unfinished", "The job did not end by itself.", run.name)
    reasons = [result.error] if result.error else []
    reasons += [f"{finding.kind}: {finding.message}" for finding in result.findings if finding.severity == "error"]
    reasons += [f"{check.name}: {check.detail}" for check in result.checks if check.fails_job]
    verdict: Verdict = "not checked" if result.status == "inconclusive" else result.status
    return Cell(verdict, reasons[0].splitlines()[0] if reasons else "", run.name)


def _launchers_agree(runs: Sequence[Run]) -> list[Check]:
    """Every run's `environment` fields, rank by rank, against those of the first with the same ranks and device."""
    worlds: dict[tuple[object, ...], list[tuple[Run, list[dict[str, Any]]]]] = defaultdict(list)
    asked = [run for run in runs if run.config.get("workload.check") in ("environment", "all")]
    for run in asked:
        if run.result and all(ranks := [_environment(run, rank) for rank in range(run.result.world_size)]):
            worlds[len(ranks), run.config.get("nodes"), run.result.device].append((run, ranks))
    if len(_launchers(asked)) < 2:
        return []
    compared = [world for world in worlds.values() if len(_launchers(run for run, _ in world)) > 1]
    differences = [
        f"rank {rank} has {name}={show(ours.get(name))} under {first.config['launcher']} "
        f"and {show(theirs.get(name))} under {run.config['launcher']}"
        for (first, expected), *others in compared
        for run, found in others
        for rank, (ours, theirs) in enumerate(zip(expected, found, strict=True))
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if differences:
        return [Check("launchers_agree", False, f"{name_some(list(dict.fromkeys(differences)), 3)}.")]
    agreeing = _launchers(run for world in compared for run, _ in world)
    if missing := [name for name in _launchers(asked) if name not in agreeing]:
        return [Check("launchers_agree", None, f"There is no environment to compare under {', '.join(missing)}.")]
    fields = len(compared[0][0][1][0])
    return [Check("launchers_agree", True, f"Each rank has the same {fields} fields under {', '.join(agreeing)}.")]


def _environment(run: Run, rank: int) -> dict[str, Any]:
    fields = run.folder.rank(rank).read_env().items()
    return {
        name: value for name, value in fields if name.startswith(_ENVIRONMENT_SOURCES) and name not in _OF_ONE_LAUNCH
    }


def _launchers(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(str(run.config["launcher"]) for run in runs))


def _axes(runs: Sequence[Run]) -> list[str]:
    return [key for key in differing_keys(runs) if key not in _NO_AXIS]


def _experiment(run: Run) -> str:
    origin = run.folder.read_job().get("origin")
    return str(origin.get("experiment") if isinstance(origin, dict) else None)


def _badness(cell: Cell) -> int:
    return VERDICTS.index(cell.verdict)
