"""ddp-lab report: one HTML page that opens offline."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ddp_lab.analysis.compare.comparison import compare
from ddp_lab.analysis.plain_text import printable
from ddp_lab.cli.compare import add_question, question_of
from ddp_lab.cli.compare_view import warn_of_folders
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.files import write_atomically

_SUFFIXES = (".html", ".htm")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-lab report",
        description="Write the verdict, the findings and charts of runs as one HTML page that opens offline.",
        epilog="A gate's outcome is shown on the page. Only `compare` turns it into an exit status.",
    )
    add_question(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="by default report.html in the first DIR")
    options = parser.parse_intermixed_args(arguments)
    path = Path(options.output or options.folders[0]).expanduser()
    if path.is_dir() or not options.output:
        path /= "report.html"
    if path.exists() and path.suffix.lower() not in _SUFFIXES:
        raise InvalidInput(
            f"-o {path} exists and is no HTML file, so it is left alone. Choose a name that ends in .html."
        )
    comparison = compare(question_of(options))
    warn_of_folders(comparison)

    from ddp_lab.analysis.report.page import render  # NumPy and plotly are not needed for --help or a refusal

    page = render(comparison)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}. Choose another place with -o FILE.") from None
    print(printable(f"Report: {path}"))
    return 0
