"""The command that each task of a Slurm job or a TrainJob runs."""

import os

from ddp_lab.core.errors import InvalidInput
from ddp_lab.launch.carried import join_carried
from ddp_lab.launch.launchers.base import Launch


def main(run_dir: str | None = None) -> None:
    os._exit(join_carried(run_dir, _finish))


def _finish(launch: Launch, refusal: InvalidInput | None) -> int:
    # Only the supervisor pays for these imports.
    from ddp_lab.cli.display import Display
    from ddp_lab.cli.execution import Prepared, exit_status, finish

    return exit_status([finish(Prepared(launch, refusal), Display(stderr=launch.program is not None))])


if __name__ == "__main__":
    main()
