"""Lets users type overrides as they would expect to, within Hydra's grammar."""

import re
from functools import reduce

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException, OverrideParseException
from omegaconf import MISSING

from ddp_lab.core.errors import ConfigError

_KEY = re.compile(r"[+~]{0,2}[\w./@-]+", re.ASCII)
_OPEN_MAPPINGS = ("env.", "slurm.options.", "kubeflow.resources.", "kubeflow.labels.")
# These lists are the words of a command line, in which 1.10 is not 1.1.
ARGUMENT_LISTS = ("workload.args", "torchrun.args", "accelerate.args", "mpirun.args", "slurm.srun_args")
_BRACES = reduce(lambda inner, _: rf"\{{(?:[^{{}}]|{inner})*+\}}", range(16), "(?!)")  # balanced, up to 16 deep
_LIST_TOKEN = re.compile(
    r"""[\[\],\s]|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|"""
    rf"(?P<bare>(?:\\.|{_BRACES}|[^\[\],])+(?<!\s))",
    re.DOTALL,
)
_UNDECODED = re.compile(r"(\\*)([\udc80-\udcff])")  # how Python holds a byte that is no UTF-8, as in a Latin-1 name
_STRUCTURED = re.compile(r"""['"\[{]|\w+\(.*\)$""")  # quoted, a list, a mapping or a sweep function


def normalise(override: str, sweeping: bool) -> str:
    key, equals, value = override.partition("=")
    if override.endswith(".py") and not equals:
        raise ConfigError(f"{override} is not an override. To run a script, use: ddp-lab watch -- {override}")
    if not _KEY.fullmatch(key) or not (equals or key.startswith("~")):
        raise ConfigError(f"{override} is not an override. Write KEY=VALUE, with no space around the =.")
    is_argument = key.lstrip("+").startswith("args.")
    if is_argument or f"{key}.".startswith(_OPEN_MAPPINGS):
        key = f"++{key.lstrip('+')}"  # any name may be set there, so none needs Hydra's +
    is_text = is_argument or key.lstrip("+").startswith(("env.", "label"))
    value = _spelled_out(value)
    if key.lstrip("+") in ARGUMENT_LISTS:
        value = with_words_as_typed(value)
    if equals and not _STRUCTURED.match(value):
        # Outside a sweep, a comma in a variable is part of it: CUDA_VISIBLE_DEVICES=0,1.
        parts = value.split(",") if sweeping or is_argument or not is_text else [value]
        value = ",".join(quoted(part) if _needs_quotes(part, is_text) else part for part in parts)
    result = f"{key}{equals}{value}"
    try:
        parsed = OverridesParser.create().parse_overrides([result])[0]
    except OverrideParseException as error:
        raise ConfigError(f"{override} cannot be read: {str(error).splitlines()[0]}. Quote the value.") from None
    if equals and not parsed.is_delete():
        is_list_of_choices = parsed.is_choice_sweep() and parsed.value_type != ValueType.GLOB_CHOICE_SWEEP
        for choice in parsed.sweep_iterator() if is_list_of_choices else [parsed.value()]:
            _refuse_changed_words(parsed.key_or_group, choice, value)
    return result


def _refuse_changed_words(key: str, value: object, typed: str) -> None:
    """Only a list that is set as a whole, by its own key, keeps its words as typed."""
    for name in ARGUMENT_LISTS:
        parent, _, field = name.partition(".")
        is_changed_word = key.startswith(f"{name}.") and not all(
            part is None or _is_kept(part) for part in (token["bare"] for token in _LIST_TOKEN.finditer(typed))
        )
        if is_changed_word or (key == parent and isinstance(value, dict) and field in value):
            raise ConfigError(f"{key}= may change the words of {name}, as 1.10 to 1.1. Write {name}=[...] instead.")


def with_words_as_typed(lists: str) -> str:
    """One list or a sweep over several, with quotes around each word that Hydra would change or refuse."""
    depth = 0

    def keep(token: re.Match[str]) -> str:
        nonlocal depth
        word = token[0]
        depth += (word == "[") - (word == "]")
        if word.strip("'\"") == MISSING:
            return quoted(literal(MISSING))
        return quoted(word) if depth and token["bare"] and not _is_kept(word) else word

    return _LIST_TOKEN.sub(keep, lists)


def _is_kept(word: str) -> bool:
    try:
        parsed = OverridesParser.create().parse_overrides([f"key=[{word}]"])[0].value()
    except HydraException:
        return False
    value = parsed[0] if isinstance(parsed, list) and parsed else None
    if isinstance(value, str):
        return value == word or "\\" in word  # that is an escape, typed for Hydra
    return type(value) in (int, float) and str(value) == word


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
    """What OmegaConf resolves to this very text: it finds no interpolation in it, and no missing value."""
    if text == MISSING:
        return f"{_char('?')}??"
    return _spelled_out(re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text))


def _spelled_out(text: str) -> str:
    return _UNDECODED.sub(lambda match: match[1] * 2 + _char(match[2]), text)


def _char(character: str) -> str:
    return f"${{ddp_lab.char:{ord(character)}}}"
