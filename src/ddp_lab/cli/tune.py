"""ddp-lab tune [KEY=VALUE ...] [-- train.py [ARGS]]: predicts, then confirms, the best bucket_cap_mb."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ddp_lab.analysis.tuning.outcome import conclude_tuning
from ddp_lab.cli import tune_view
from ddp_lab.cli.terminal import Terminal, short_path
from ddp_lab.core import schema
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.files import write_json
from ddp_lab.core.runs.probes import TUNING_FILE


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = _parser().parse_intermixed_args(arguments[:split])
    command = arguments[split + 1 :] if "--" in arguments else None
    words: list[str] = options.words
    if options.multirun:
        raise InvalidInput("tune chooses the sizes and the repeats itself. Remove -m, and give each key one value.")
    if command is None and len(words) == 1 and os.path.isdir(os.path.expanduser(words[0])):
        outcome = conclude_tuning(Path(words[0]).expanduser(), options.world_sizes, options.link_gbit_s)
        tune_view.show(outcome, Terminal())
        return 0
    if stray := next((word for word in words if "=" not in word and not word.startswith("~")), None):
        raise InvalidInput(f"{stray} is neither KEY=VALUE nor, by itself, a folder of tune. A script goes after --.")

    from ddp_lab.cli.tune_jobs import TuningJobs  # reading a folder needs no Hydra

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    jobs = TuningJobs(words, command, options.config_dir)
    status = jobs.probe()
    if status or not jobs.concludes:
        return status
    status = jobs.confirm(options.best, options.repeats)
    outcome, terminal = conclude_tuning(jobs.path, options.world_sizes, options.link_gbit_s), Terminal()
    try:
        write_json(jobs.path / TUNING_FILE, outcome.to_dict())
    except OSError as error:
        print(f"warning: {TUNING_FILE} cannot be written to {jobs.path}: {error.strerror}", file=sys.stderr)
    tune_view.show(outcome, terminal)
    terminal.line(f"Folder: {short_path(jobs.path)}", "dim")
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddp-lab tune",
        usage="ddp-lab tune [KEY=VALUE ...] [FLAGS] [-- train.py [ARGS]]\n       ddp-lab tune DIR [FLAGS]",
        description="Predict the step time of every bucket size from one short run, and run the best few to confirm. "
        "Given its own folder, say again what that shows, and run nothing.",
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="KEY=VALUE", help="the job, as for any run; see ddp-lab --help")
    add("--best", type=_number(int, 1), default=3, metavar="N", help="how many sizes to run beside the default (3)")
    add(
        "--repeats",
        type=_number(int, 0),
        metavar="N",
        help="so many runs of each, rather than until a verdict; 0 only predicts",
    )
    add("--world-sizes", type=_numbers(int, 2), default=(), metavar="N,N", help="to project to (8,64)")
    add(
        "--link-gbit-s", type=_numbers(float, 0.001), default=(), metavar="G,G", help="a rank's, to project to (10,100)"
    )
    add("--config-dir", "-cd", metavar="DIR", help="your own configs")
    add("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    return parser


def _number(kind: type[float] | type[int], least: float) -> Callable[[str], Any]:
    def parse(text: str) -> float:
        try:
            return schema.parse(text, schema.Key(kind, None, at_least=least, at_most=10**9))
        except ValueError:
            whole = "whole " * (kind is int)
            raise argparse.ArgumentTypeError(f"{text} is no {whole}number of {least} or more") from None

    return parse


def _numbers(kind: type[float] | type[int], least: float) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(map(_number(kind, least), text.split(","))))
