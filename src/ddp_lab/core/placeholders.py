"""`{NAME}` in a watched script's arguments stands for the value of `args.NAME`."""

import re
from collections.abc import Mapping, Sequence

from ddp_lab.core.errors import ConfigError
from ddp_lab.core.phrases import name_some
from ddp_lab.core.secrets import Secrets

_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w-]+)\}")  # ${NAME} is a shell's


def fill(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Other braces stay, and so do those within a value."""
    return [_PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in words]


def check_use(words: Sequence[str], values: Mapping[str, str]) -> None:
    """Raises ConfigError for a key that fills nothing, and for one that would take a secret into the run folder."""
    names = [_PLACEHOLDER.findall(word) for word in words]
    for key in values:
        if not any(key in own for own in names):
            spare = [f"{{{name}}}" for own in names for name in own if name not in values]
            hint = f" Nothing fills {name_some(spare)}." if spare else ""
            raise ConfigError(
                f"args.{key} fills nothing: no argument of a watched script holds {{{key}}}.{hint} "
                f"Write it after --, as in: ddp-lab watch ... -- train.py --{key} {{{key}}}",
                f"args.{key}",
            )
    in_the_config = Secrets({}).hide(values)
    for own, hidden in zip(names, Secrets({}).hide(fill(words, values)), strict=True):
        for key in own:
            if key in values and values[key] not in hidden and values[key] == in_the_config[key]:
                raise ConfigError(
                    f"args.{key} fills in a secret, but would be saved as it is. Name it so, as in args.{key}_secret.",
                    f"args.{key}",
                )
