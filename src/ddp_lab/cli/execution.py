"""Runs one planned job in its folder, alone or as part of a sweep."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_lab.cli.composer import expose
from ddp_lab.cli.display import Display
from ddp_lab.cli.plan import Plan
from ddp_lab.errors import InvalidInput
from ddp_lab.runs.claim import claim
from ddp_lab.runs.records import Result
from ddp_lab.supervisor import refuse, supervise


def claim_output(config: DictConfig, kind: str, mark: str) -> Path:
    """The folder that hydra.run.dir or hydra.sweep.dir names."""
    expose(config)
    unresolved: Any = OmegaConf.to_container(config.hydra[kind])
    # A folder named after the time was not chosen for its exact name, and two can start in one second.
    by_time = "${now:" in str(unresolved["dir"])
    return claim(Path(str(config.hydra[kind].dir)).expanduser(), mark, key=f"hydra.{kind}.dir", may_rename=by_time)


def execute(plan: Plan, path: Path, display: Display) -> Result:
    try:
        launch = plan.write(path)
    except OSError as error:
        raise InvalidInput(f"Cannot write to {path}: {error.strerror}. Choose another output_root.") from None
    if plan.refusal is not None:
        result = refuse(launch, plan.refusal)
    else:
        with display.progress(launch) as on_tick:
            result = supervise(launch, on_tick, display.finding)
    display.summary(result, launch.folder)
    return result


def exit_status(results: Sequence[Result]) -> int:
    statuses = {result.status for result in results}
    if "interrupted" in statuses:
        return 130
    if "failed" in statuses:
        return 1
    return 2 if "invalid" in statuses or statuses == {"unsupported"} else 0
