"""The pass/fail matrices of fault drills and of conformance sweeps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ddp_lab.analysis.compare.matrix import Matrix, conformance_matrix
from ddp_lab.analysis.runs import Run
from ddp_lab.core.phrases import counted, number


@dataclass(frozen=True)
class Cell:
    text: str
    tone: str = ""  # a verdict or a status, which colours it
    detail: str = ""


@dataclass(frozen=True)
class Scorecard:
    title: str
    runs: int
    tally: str
    has_failed: bool
    columns: list[str]
    rows: list[list[Cell]]
    remarks: list[str]


def scorecards(runs: Sequence[Run]) -> Iterator[Scorecard]:
    if drills := [(run, run.result.drill) for run in runs if run.result and run.result.drill]:
        yield _of_drills(drills)
    sweeps = defaultdict(list)
    for run in runs:
        sweeps[run.folder.path.parent, run.config.get("workload") == "trainer"].append(run)
    for members in sweeps.values():
        if matrix := conformance_matrix(members):
            yield _of_conformance(matrix, len(members))


def _of_drills(drills: Sequence[tuple[Run, dict[str, Any]]]) -> Scorecard:
    def answer(value: object) -> Cell:
        return Cell("-") if value is None else Cell("yes", "passed") if value else Cell("no", "failed")

    rows = [
        [
            Cell(run.name),
            *(Cell(str(drill.get(name) or "-")) for name in ("fault", "expected", "found")),
            answer(drill.get("caught")),
            answer(drill.get("right_rank")),
            Cell("-" if drill.get("seconds_to_verdict") is None else number(drill["seconds_to_verdict"])),
            Cell(run.status, run.status),
        ]
        for run, drill in drills
    ]
    tally = f"{sum(bool(drill.get('caught')) for _, drill in drills)} of {counted(len(drills), 'fault')} caught."
    columns = ["run", "fault", "expected", "found", "caught", "right rank", "seconds to verdict", "status"]
    return Scorecard(
        "Fault drills", len(drills), tally, any(run.status == "failed" for run, _ in drills), columns, rows, []
    )


def _of_conformance(matrix: Matrix, runs: int) -> Scorecard:
    rows = [
        [Cell(value) for value in row.values.values()]
        + [Cell(c.verdict, c.verdict, c.detail) if (c := row.cells.get(name)) else Cell("-") for name in matrix.columns]
        for row in matrix.rows
    ]
    words = {True: "passed", False: "failed", None: "not checked"}
    remarks = matrix.remarks + [f"{check.name} {words[check.passed]}: {check.detail}" for check in matrix.checks]
    return Scorecard(
        matrix.title, runs, matrix.tally, matrix.has_failed, [*matrix.keys, *matrix.columns], rows, remarks
    )
