"""ddp-lab report: one HTML page that opens offline, timelines for Perfetto, or event files for TensorBoard."""

import argparse
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ddp_lab.analysis.compare.comparison import Comparison, compare
from ddp_lab.analysis.plain_text import printable
from ddp_lab.analysis.report.timeline import timeline
from ddp_lab.cli.compare import add_question, question_of
from ddp_lab.cli.compare_view import warn_of_folders
from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.phrases import warn
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.files import to_json, write_atomically

_TIMELINE = "timeline.json"
_TIMELINE_BEGINS = b'{"displayTimeUnit": "ms", "traceEvents":'


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-lab report",
        description="Write the verdict, the findings and charts of runs as one HTML page that opens offline. "
        "Or write the runs for Perfetto or TensorBoard.",
        epilog="A gate's outcome is shown on the page. Only `compare` turns it into an exit status.",
    )
    add_question(parser)
    writers = {"html": _write_page, "perfetto": _write_timelines, "tensorboard": _write_event_files}
    parser.add_argument(
        "--format",
        choices=writers,
        default="html",
        help="perfetto: a timeline of all ranks' steps and collectives; tensorboard: metrics and hyperparameters",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help=f"by default report.html or tensorboard/ in the first DIR, or {_TIMELINE} in each run's folder",
    )
    options = parser.parse_intermixed_args(arguments)
    comparison = compare(question_of(options))
    warn_of_folders(comparison)
    writers[options.format](comparison, Path(options.output).expanduser() if options.output else None)
    return 0


def _write_page(comparison: Comparison, output: Path | None) -> None:
    path = output if output and not output.is_dir() else (output or _first_folder(comparison)) / "report.html"
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise InvalidInput(
            f"-o {path} exists and is no HTML file, so it is left alone. Choose a name that ends in .html."
        )
    from ddp_lab.analysis.report.page import render  # NumPy and plotly are not needed for --help or a refusal

    page = render(comparison)
    with _writing(path):
        write_atomically(path, page)
    print(printable(f"Report: {path}"))


def _write_timelines(comparison: Comparison, output: Path | None) -> None:
    runs, written = comparison.runs, 0
    if output and len(runs) > 1:
        raise InvalidInput(f"A timeline shows one run, and these are {len(runs)}. Give one run's folder, or no -o.")
    for run in runs:
        path = output if output and not output.is_dir() else (output or run.folder.path) / _TIMELINE
        trace = timeline(read_evidence(run.folder), run.findings)
        if trace is None:
            warn(printable(f"{run.folder.path} has no journal, and so no timeline."))
            continue
        with _writing(path):
            if path.exists() and not _is_a_timeline(path):
                raise InvalidInput(f"{path} exists and is no timeline, so it is left alone. Choose another with -o.")
            write_atomically(path, to_json(trace))
        print(printable(f"Timeline: {path}"))
        written += 1
    if not written:
        raise InvalidInput("No run has a journal. Give the whole folder of a run whose ranks started.")


def _is_a_timeline(path: Path) -> bool:
    with path.open("rb") as file:
        return _TIMELINE_BEGINS.startswith(file.read(len(_TIMELINE_BEGINS)))


def _write_event_files(comparison: Comparison, output: Path | None) -> None:
    try:
        from ddp_lab.analysis.report.event_files import write_event_files
    except ModuleNotFoundError as error:
        raise Unsupported(f"--format tensorboard needs {error.name}. Use: pip install tensorboard") from None
    folder = output or _first_folder(comparison) / "tensorboard"
    with _writing(folder):
        write_event_files([entry.group for entry in comparison.entries], folder)
    print(printable(f"To see them: tensorboard --logdir {shlex.quote(str(folder))}"))


def _first_folder(comparison: Comparison) -> Path:
    return Path(comparison.question.folders[0]).expanduser()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}. Choose another place with -o.") from None
