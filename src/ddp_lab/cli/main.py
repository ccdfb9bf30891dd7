"""Chooses the command, and turns its outcome into the exit status."""

import importlib
import os
import sys
from collections.abc import Sequence

from ddp_lab.core.errors import InvalidInput, Unsupported, suggest
from ddp_lab.core.secrets import Secrets

# Each is a module of this package with a main(arguments).
COMMANDS = ("watch", "verify", "diagnose", "compare", "report", "tune", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        command = _take_command(arguments)
        return importlib.import_module(f"ddp_lab.cli.{command}").main(arguments)
    except (InvalidInput, Unsupported) as error:
        secrets = Secrets(os.environ)
        secrets.hide(arguments)  # the message may quote one
        print(f"error: {secrets.scrub(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `ddp-lab --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _take_command(arguments: list[str]) -> str:
    if not arguments or not arguments[0].isalpha():
        return "run"
    if arguments[0] not in COMMANDS:
        raise InvalidInput(f"{arguments[0]} is neither a command nor KEY=VALUE. {suggest(arguments[0], COMMANDS)}")
    return arguments.pop(0)
