"""ddp-lab compare: runs and sweeps side by side, and the regression gate."""

import argparse
import io
import sys
from collections.abc import Sequence

from ddp_lab.analysis.compare.comparison import DEFAULT_GATE_PERCENT, DEFAULT_LOSS_PERCENT, Question, compare
from ddp_lab.analysis.compare.gate import decide
from ddp_lab.cli.compare_view import FORMATS
from ddp_lab.core import schema


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-lab compare",
        description="Group repeated runs, show what differs, and judge each group against its baseline.",
        epilog="With a gate the exit status is 0 if a regression is ruled out, 1 if it is shown or a run failed, "
        "and 3 if the runs cannot decide.",
    )
    add_question(parser)
    parser.add_argument("--format", choices=list(FORMATS), default="table")
    options = parser.parse_intermixed_args(arguments)
    comparison = compare(question_of(options))
    decision = decide(comparison)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not turn a gate's status into that of a crash
        sys.stdout.reconfigure(errors="backslashreplace")
    FORMATS[options.format](comparison, decision)
    return decision.exit_status if decision else 0


def add_question(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, a sweep, or a folder of those")
    parser.add_argument(
        "--baseline",
        action="append",
        metavar="DIR",
        help="compare each group with the one of the same config in DIR, rather than with the first group",
    )
    parser.add_argument(
        "--match", action="append", metavar="KEYS", help="compare groups that are equal in these keys, as in a,b"
    )
    parser.add_argument(
        "--metric",
        action="append",
        metavar="NAME",
        help="judge this rather than the time per token, sample or step; may be repeated; "
        "NAME:higher says which way is better",
    )
    parser.add_argument(
        "--gate",
        type=_percent,
        metavar="PERCENT",
        help=f"fail on a regression beyond this; also what counts as the same ({DEFAULT_GATE_PERCENT:g} without it)",
    )
    parser.add_argument(
        "--loss-tolerance",
        type=_percent,
        metavar="PERCENT",
        help=f"fail if the loss curves part by more than this (without it, {DEFAULT_LOSS_PERCENT:g} is only reported)",
    )


def question_of(options: argparse.Namespace) -> Question:
    keys = [key for text in options.match or () for key in text.replace(",", " ").split()]
    baseline, metrics = options.baseline or (), options.metric or ()
    return Question(options.folders, baseline, metrics, keys, options.gate, options.loss_tolerance)


def _percent(text: str) -> float:
    try:
        return schema.parse(text.removesuffix("%"), schema.Key(float, None, at_least=0))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no percentage. Use 0 or more, such as 5 or 2.5.") from None
