"""ddp-lab compare: runs and sweeps side by side."""

import argparse
from collections.abc import Sequence

from ddp_lab.cli.display import Display


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-lab compare", description="Show runs side by side: the keys that differ, and the metrics."
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, a sweep, or a folder of those")
    parser.add_argument("--metric", action="append", metavar="NAME", help="show this metric; may be repeated")
    options = parser.parse_intermixed_args(arguments)
    Display().comparison(*options.folders, metrics=options.metric)
    return 0
