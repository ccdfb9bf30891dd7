"""ddp-lab doctor: which devices, backends, precisions and launchers really work here."""

import argparse
import dataclasses
import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from ddp_lab.cli.composer import Composer
from ddp_lab.cli.doctor.attempt import Answer, attempt
from ddp_lab.cli.doctor.trials import Trial, all_trials
from ddp_lab.cli.overrides import literal, normalise, quoted
from ddp_lab.cli.plan import plan
from ddp_lab.cli.terminal import Terminal, short_path
from ddp_lab.core.errors import InvalidInput, suggest
from ddp_lab.core.runs.files import to_json

_COLOURS = {"works": "green", "missing": "yellow", "broken": "red", "unknown": "yellow"}


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    composer = Composer(options.config_dir)
    job = plan(composer, composer.compose([normalise(text, False) for text in options.overrides])).job
    if not options.timeout > 0:
        raise InvalidInput(f"--timeout {options.timeout:g} leaves no time. Use a number of seconds above 0.")
    trials = _chosen(list(all_trials(composer.options)), options.only)
    users = [*options.overrides, *([f"--config-dir={options.config_dir}"] if options.config_dir else [])]
    folder, terminal, answers = _new_folder(Path(job.output_root).expanduser()), Terminal(), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job under way is stopped too
    try:
        for number, trial in enumerate(trials):
            place = folder / f"{number}_{trial.kind}"
            for answer in attempt(trial, trial.command(users, quoted(literal(str(place)))), place, options.timeout):
                answers.append(answer)
                if options.format == "text":
                    _show(terminal, answer)
    finally:
        is_sound = not any(answer.state == "broken" for answer in answers)
        if is_sound:
            shutil.rmtree(folder, ignore_errors=True)
    if options.format == "json":
        print(to_json({"answers": answers, "folder": None if is_sound else str(folder)}, indent=2))
    elif not is_sound:
        terminal.line(f"The runs are in {short_path(folder)}", "dim")
    return 0 if is_sound else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddp-lab doctor",
        description="Run a tiny job with each device, backend, precision and launcher. On Slurm, that queues one.",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for all jobs, as cluster=ours or python=...")
    parser.add_argument("--config-dir", metavar="DIR")
    parser.add_argument("--only", metavar="NAME,...", help="kinds or options, as backend,mpirun")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each job; default 120")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    return parser


def _chosen(trials: list[Trial], only: str | None) -> list[Trial]:
    if only is None:
        return trials

    def names(trial: Trial, value: str) -> set[str]:
        return {trial.kind, trial.name_of(value), *trial.name_of(value).split("/")}

    wanted, known = set(only.split(",")), {n for trial in trials for value in trial.values for n in names(trial, value)}
    for name in sorted(wanted - known):
        raise InvalidInput(f"--only {name}: the doctor tries no such thing. {suggest(name, known)}")
    kept = [dataclasses.replace(t, values=[value for value in t.values if names(t, value) & wanted]) for t in trials]
    return [trial for trial in kept if trial.values]


def _new_folder(root: Path) -> Path:
    """Under the output root, which a cluster's nodes can reach."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="doctor_", dir=root)).absolute()
    except OSError as error:
        raise InvalidInput(f"output_root={root} cannot be written to: {error.strerror}. Choose another.") from None


def _show(terminal: Terminal, answer: Answer) -> None:
    state = f"{answer.state:<9}", _COLOURS[answer.state]
    terminal.print(Text.assemble((f"{answer.kind:<11}", "dim"), f"{answer.name:<11} ", state, answer.detail))
