"""ddp-lab watch [KEY=VALUE ...] -- train.py [ARGS]"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ddp_lab.cli import run
from ddp_lab.cli.overrides import literal, quoted
from ddp_lab.errors import InvalidInput

_USAGE = "Use: ddp-lab watch [KEY=VALUE ...] -- train.py [ARGS], or -- -m MODULE [ARGS]"


def main(arguments: Sequence[str]) -> int:
    arguments = list(arguments)
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, command = ["workload=script", *arguments[:split]], arguments[split + 1 :]
    if {"-h", "--help"} & set(ours):
        return run.main(ours)
    program = os.path.basename(command[0]) if command else ""
    if re.fullmatch(r"python[\d.]*|torchrun|accelerate|mpirun|srun", program):
        raise InvalidInput(
            f"Leave out {command[0]}: the lab starts the ranks. Choose with python= and launcher=. {_USAGE}"
        )
    if len(command) > 1 and command[0] == "-m":
        ours, script_arguments = [*ours, f"workload.module={command[1]}"], command[2:]
    elif command and not command[0].startswith("-"):
        ours, script_arguments = [*ours, f"workload.script={quoted(literal(command[0]))}"], command[1:]
        if _spawns_ranks(Path(command[0])) and not any(text.startswith("world_size=") for text in ours):
            ours.append("world_size=1")
    else:
        raise InvalidInput(f"watch needs a script after --. {_USAGE}")
    # Not as an override: those are shown and saved as one text, in which a secret would be hard to find.
    return run.main(ours, {"workload.args": [literal(text) for text in script_arguments]} if script_arguments else {})


def _spawns_ranks(script: Path) -> bool:
    """Two copies of such a script would each start a whole world."""
    try:
        source = script.read_text(errors="replace")
    except OSError:
        return False
    return bool(re.search(r"^[^#\n]*\b(spawn|start_processes)\(", source, re.MULTILINE))
