"""ddp-lab watch [KEY=VALUE ...] -- train.py [ARGS], or -- COMMAND [ARGS]"""

import os
import shutil
from collections.abc import Sequence

from ddp_lab.cli import run
from ddp_lab.cli.overrides import literal, quoted
from ddp_lab.core.errors import InvalidInput


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, command = arguments[:split], arguments[split + 1 :]
    if {"-h", "--help"} & set(ours):
        return run.main(["workload=script", *ours])
    return run.main(*script_overrides("watch", ours, command))


def script_overrides(verb: str, ours: Sequence[str], command: Sequence[str]) -> tuple[list[str], dict[str, object]]:
    """The arguments that run `command` as the workload, and the values to set after them."""
    usage = f"Use: ddp-lab {verb} [KEY=VALUE ...] -- train.py [ARGS], -- -m MODULE [ARGS] or -- COMMAND [ARGS]"
    for key in ("workload.script", "workload.module", "workload.command"):
        if command and is_typed(key, ours):
            raise InvalidInput(f"{key}= would be ignored, since what to run is named after --. Remove it.")
    ours = ["workload=script", *ours]
    if len(command) > 1 and command[0] == "-m":
        ours, script_arguments = [*ours, f"workload.module={quoted(literal(command[1]))}"], command[2:]
    elif command and not command[0].startswith("-") and _is_a_program(command[0]):
        for key in ("world_size", "nodes", "launcher", "python"):
            if is_typed(key, ours):
                raise InvalidInput(f"{key}= has no effect on {command[0]}, which starts the ranks itself. Remove it.")
        ours += [f"workload.command={quoted(literal(command[0]))}", "launcher=command"]
        script_arguments = command[1:]
    elif command and not command[0].startswith("-"):
        ours, script_arguments = [*ours, f"workload.script={quoted(literal(command[0]))}"], command[1:]
    else:
        raise InvalidInput(f"{verb} needs a script or a command after --. {usage}")
    values: dict[str, object] = {}
    if script_arguments:
        # Not as an override: those are shown and saved as one text, in which a secret would be hard to find.
        # A workload.args that was typed too is added to these.
        values["workload.args"] = [literal(text) for text in script_arguments]
    if is_typed("steps", ours) and not is_typed("workload.stop_after_steps", ours):
        values["workload.stop_after_steps"] = True
    return ours, values


def is_typed(key: str, overrides: Sequence[str]) -> bool:
    return any(text.lstrip("+").startswith(f"{key}=") for text in overrides)


def _is_a_program(word: str) -> bool:
    """As opposed to what Python runs: a file with its suffix, a folder, or a file that cannot be executed."""
    if word.endswith((".py", ".pyc", ".pyz")):
        return False
    return word.endswith((".sh", ".bash")) or shutil.which(word) is not None or not os.path.exists(word)
