"""What a sweep prints at its end."""

from collections.abc import Sequence
from pathlib import Path

from ddp_lab.cli.display import Display
from ddp_lab.cli.execution import exit_status
from ddp_lab.runs.records import Result


def conclude_sweep(display: Display, path: Path, results: Sequence[Result]) -> int:
    """Returns the exit status."""
    if any(result.drill for result in results):
        _scorecard(display, results)
    else:
        display.comparison(path)
    return exit_status(results)


def _scorecard(display: Display, results: Sequence[Result]) -> None:
    words = {True: "yes", False: "NO", None: None}
    rows = [
        {
            "fault": drill["fault"],
            "status": result.status,
            "expected": drill["expected"],
            "found": drill["found"],
            "caught": words[drill["caught"]],
            "right rank": words[drill["right_rank"]],
            "seconds to verdict": drill["seconds_to_verdict"],
        }
        for result in results
        if (drill := result.drill)
    ]
    display.table(list(rows[0]), rows, numeric=["seconds to verdict"])
    display.line(f"{sum(row['caught'] == 'yes' for row in rows)} of {len(rows)} faults caught.", "bold")
