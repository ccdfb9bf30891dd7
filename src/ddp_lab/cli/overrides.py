"""Lets users type overrides as they would expect to, within Hydra's grammar."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

from ddp_lab.errors import ConfigError

_KEY = re.compile(r"[+~]{0,2}[\w./@-]+", re.ASCII)
_OPEN_MAPPINGS = ("env.", "slurm.options.", "kubeflow.resources.", "kubeflow.labels.")
_STRUCTURED = re.compile(r"""['"\[{]|\w+\(.*\)$""")  # quoted, a list, a mapping or a sweep function


def normalise(override: str, sweeping: bool) -> str:
    key, equals, value = override.partition("=")
    if override.endswith(".py") and not equals:
        raise ConfigError(f"{override} is not an override. To run a script, use: ddp-lab watch -- {override}")
    if not _KEY.fullmatch(key) or not (equals or key.startswith("~")):
        raise ConfigError(f"{override} is not an override. Write KEY=VALUE, with no space around the =.")
    if f"{key}.".startswith(_OPEN_MAPPINGS):
        key = f"++{key}"  # any name may be set there, so none needs Hydra's +
    is_text = key.lstrip("+").startswith(("env.", "label"))
    if equals and not _STRUCTURED.match(value):
        # Outside a sweep, a comma in a variable is part of it: CUDA_VISIBLE_DEVICES=0,1.
        parts = value.split(",") if sweeping or not is_text else [value]
        value = ",".join(quoted(part) if _needs_quotes(part, is_text) else part for part in parts)
    result = f"{key}{equals}{value}"
    try:
        OverridesParser.create().parse_overrides([result])
    except OverrideParseException as error:
        raise ConfigError(f"{override} cannot be read: {str(error).splitlines()[0]}. Quote the value.") from None
    return result


def _needs_quotes(value: str, is_text: bool) -> bool:
    """The grammar refuses é, = or ~ in a path, and would turn the text 007 into the number 7."""
    try:
        parsed = OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except OverrideParseException:
        return True
    if re.fullmatch(r"[+-]?(nan|inf)", value, re.IGNORECASE):  # no key takes these as numbers; fault=nan is a name
        return True
    if not is_text or value == "null":
        return False
    return parsed.is_sweep_override() or isinstance(parsed.value(), bool) or str(parsed.value()) != value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(text: str) -> str:
    """Text in which OmegaConf finds no interpolation."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)
