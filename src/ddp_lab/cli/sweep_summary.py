"""What a sweep prints at its end."""

from collections.abc import Sequence
from pathlib import Path

from ddp_lab.analysis.compare.comparison import Question, compare
from ddp_lab.analysis.compare.matrix import Cell, Matrix, conformance_matrix
from ddp_lab.analysis.runs import Run, read_runs
from ddp_lab.cli import compare_view
from ddp_lab.cli.display import Display
from ddp_lab.cli.execution import exit_status
from ddp_lab.cli.terminal import short_path
from ddp_lab.core.runs.records import Result

_MOST_COLUMNS = 6  # a wider matrix is turned on its side
_DRILLED_UNDER = ("workload", "strategy", "backend", "launcher", "world_size")


def conclude_sweep(display: Display, path: Path, results: Sequence[Result]) -> int:
    """Returns the exit status."""
    runs = read_runs([path])[0]
    if any(run.result and run.result.drill for run in runs):
        _scorecard(display, runs)
        return exit_status(results)
    matrix = conformance_matrix(runs)
    if matrix is None:
        compare_view.show(compare(Question([path])), terminal=display)
        return exit_status(results)
    _matrix(display, matrix)
    display.line(f"Runs: {short_path(path)}", "dim")
    return 1 if matrix.has_failed else exit_status(results)


def _matrix(display: Display, matrix: Matrix) -> None:
    def word(cell: Cell | None) -> str | None:
        return None if cell is None else "FAILED" if cell.verdict == "failed" else cell.verdict

    rows = [row.values | {column: word(row.cells.get(column)) for column in matrix.columns} for row in matrix.rows]
    if len(matrix.columns) > max(len(rows), _MOST_COLUMNS):
        headings = ["\n".join(row.values.values()) for row in matrix.rows]
        rows = [
            {"\n".join(matrix.keys): column} | {name: row[column] for name, row in zip(headings, rows, strict=True)}
            for column in matrix.columns
        ]
    display.line(matrix.title, "bold")
    display.table(list(rows[0]), rows, numeric=[])
    for remark in matrix.remarks:
        display.line(remark)
    for check in matrix.checks:
        display.check(check)
    display.line(matrix.tally, "bold red" if matrix.has_failed else "bold")


def _scorecard(display: Display, runs: Sequence[Run]) -> None:
    words = {True: "yes", False: "NO", None: None}
    swept = [key for key in _DRILLED_UNDER if len({run.config.get(key) for run in runs}) > 1]
    rows = [
        {
            **{key: run.config.get(key) for key in swept},
            "fault": drill["fault"],
            "status": result.status,
            "expected": drill["expected"],
            "found": drill["found"],
            "caught": words[drill["caught"]],
            "right rank": words[drill["right_rank"]],
            "seconds to verdict": drill["seconds_to_verdict"],
        }
        for run in runs
        if (result := run.result) and (drill := result.drill)
    ]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    display.table(columns, rows, numeric=["seconds to verdict"])
    display.line(f"{sum(row['caught'] == 'yes' for row in rows)} of {len(rows)} faults caught.", "bold")
