"""ddp-lab watch [KEY=VALUE ...] -- train.py [ARGS]"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ddp_lab.cli import run
from ddp_lab.cli.overrides import literal, quoted
from ddp_lab.errors import InvalidInput


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, command = arguments[:split], arguments[split + 1 :]
    if {"-h", "--help"} & set(ours):
        return run.main(["workload=script", *ours])
    return run.main(*script_overrides("watch", ours, command))


def script_overrides(verb: str, ours: Sequence[str], command: Sequence[str]) -> tuple[list[str], dict[str, object]]:
    """The arguments that run `command` as the workload, and the values to set after them."""
    usage = f"Use: ddp-lab {verb} [KEY=VALUE ...] -- train.py [ARGS], or -- -m MODULE [ARGS]"
    ours = ["workload=script", *ours]
    program = os.path.basename(command[0]) if command else ""
    if re.fullmatch(r"python[\d.]*|torchrun|accelerate|mpirun|srun", program):
        raise InvalidInput(
            f"Leave out {command[0]}: the lab starts the ranks. Choose with python= and launcher=. {usage}"
        )
    if len(command) > 1 and command[0] == "-m":
        ours, script_arguments = [*ours, f"workload.module={command[1]}"], command[2:]
    elif command and not command[0].startswith("-"):
        ours, script_arguments = [*ours, f"workload.script={quoted(literal(command[0]))}"], command[1:]
        if _spawns_ranks(Path(command[0])) and not is_typed("world_size", ours):
            ours.append("world_size=1")
    else:
        raise InvalidInput(f"{verb} needs a script after --. {usage}")
    values: dict[str, object] = {}
    if script_arguments:
        # Not as an override: those are shown and saved as one text, in which a secret would be hard to find.
        values["workload.args"] = [literal(text) for text in script_arguments]
    if is_typed("steps", ours) and not is_typed("workload.stop_after_steps", ours):
        values["workload.stop_after_steps"] = True
    return ours, values


def is_typed(key: str, overrides: Sequence[str]) -> bool:
    return any(text.lstrip("+").startswith(f"{key}=") for text in overrides)


def _spawns_ranks(script: Path) -> bool:
    """Two copies of such a script would each start a whole world."""
    try:
        source = script.read_text(errors="replace")
    except OSError:
        return False
    return bool(re.search(r"^[^#\n]*\b(spawn|start_processes)\(", source, re.MULTILINE))
