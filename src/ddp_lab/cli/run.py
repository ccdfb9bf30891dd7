"""The default command: one job, or a sweep."""

import signal
from collections.abc import Mapping, Sequence

from hydra.types import RunMode

from ddp_lab.cli import usage
from ddp_lab.cli.as_rank import recognise, run_as_rank
from ddp_lab.cli.composer import Composer, parse_flags
from ddp_lab.cli.display import Display
from ddp_lab.cli.execution import claim_output, execute, exit_status, export, join_another_node
from ddp_lab.cli.overrides import normalise
from ddp_lab.cli.plan import plan
from ddp_lab.cli.sweep import Sweep
from ddp_lab.cli.sweep_summary import conclude_sweep
from ddp_lab.core.errors import ConfigError, InvalidInput
from ddp_lab.core.runs.folder import JOB_FILE
from ddp_lab.launch.launchers.base import Exporter
from ddp_lab.launch.launchers.command import become_command


def main(arguments: Sequence[str], values: Mapping[str, object] | None = None) -> int:
    """`values` are set by their dotted keys after all overrides."""
    flags = parse_flags(arguments)
    if flags.config_path or flags.experimental_rerun:
        raise ConfigError("--config-path and --experimental-rerun are not supported. Add configs with --config-dir.")
    composer = Composer(flags.config_dir, flags.config_name, values)
    overrides = [] if flags.shell_completion else [normalise(text, flags.multirun) for text in flags.overrides]
    if flags.help:
        print(usage.render(composer, composer.compose_sweep(overrides)))
        return 0
    if composer.inform(flags, overrides):
        return 0

    if rank_info := recognise(overrides):
        return run_as_rank(rank_info, composer, overrides, is_sweep=flags.multirun)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    config = composer.compose_sweep(overrides) if flags.multirun else composer.compose(overrides)
    display = Display(stderr=config.hydra.runtime.choices.workload == "script")  # stdout is the script's
    if flags.multirun or config.hydra.mode == RunMode.MULTIRUN:
        sweep = Sweep(composer, config, display)
        sweep.run()
        return conclude_sweep(display, sweep.path, sweep.results) if sweep.results else 0

    if config.hydra.sweeper.get("params"):
        raise ConfigError(f"experiment={config.hydra.runtime.choices.experiment} is a sweep. Add -m.")
    config.hydra.mode = RunMode.RUN
    job_plan = plan(composer, config)
    if job_plan.refusal is not None:
        raise job_plan.refusal
    with composer.explaining_errors():
        try:
            path = claim_output(config, "run", JOB_FILE)
        except InvalidInput:
            if launch := join_another_node(job_plan):
                become_command(launch)
            raise
    result = (export if isinstance(job_plan.launcher, Exporter) else execute)(job_plan, path, display)
    return exit_status([result]) if result else 0
