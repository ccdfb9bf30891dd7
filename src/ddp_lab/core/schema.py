"""A class's constructor is the schema of its config keys: their names, types, defaults and ranges.

The parent checks a config with this module, and a rank rebuilds the same objects from job.json
with it, so it needs nothing but the standard library.
"""

import dataclasses
import functools
import inspect
import json
import math
import pathlib
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from ddp_lab.core.errors import ConfigError, InvalidInput, suggest

T = TypeVar("T")
REQUIRED = inspect.Parameter.empty
# Limits that several keys share. They lie beyond any real job, and within what torch and the system can count.
MAX_RANKS = 2**20
MAX_STEPS = 10**12
MAX_SIZE = 2**24  # of a batch, or of a tensor's dimension
MAX_MIB = 2**20
MAX_SECONDS = 10**8
MAX_LEARNING_RATE = 10**4  # float16 ends at 65504
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
# What a key's type can be made of, for a module that imports these names for the type checker only.
_TYPE_NAMES = vars(typing) | {"typing": typing, "pathlib": pathlib, "Path": Path}


def setting(
    default: Any, doc: str, *, at_least: float | None = None, above: float | None = None, at_most: float | None = None
) -> Any:
    """Declare a dataclass field as a config key, with the text that `--help` shows and its range."""
    metadata = {"doc": doc, "at_least": at_least, "above": above, "at_most": at_most}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Key:
    kind: Any
    default: Any
    doc: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    @property
    def limits(self) -> str:
        """The range in words, or nothing."""
        bounds = {"from": self.at_least, "above": self.above, "up to": self.at_most}
        return " ".join(f"{word} {show(bound)}" for word, bound in bounds.items() if bound is not None)

    @property
    def is_block(self) -> bool:
        """Its value is a dataclass of further keys, as in slurm.partition."""
        return isinstance(self.kind, type) and dataclasses.is_dataclass(self.kind)


@functools.cache
def keys_of(cls: type) -> dict[str, Key]:
    """The config keys that `cls` takes."""
    fields = {field.name: field for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    keys = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        default, metadata = parameter.default, {}
        if field := fields.get(name):
            metadata = {k: v for k, v in field.metadata.items() if k in ("doc", "at_least", "above", "at_most")}
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
        keys[name] = Key(_type_of(cls, parameter), default, **metadata)
    return keys


def _type_of(cls: type, parameter: inspect.Parameter) -> Any:
    """Each key by itself, so that an annotation that only a type checker can resolve costs no other key its check."""
    if parameter.annotation is parameter.empty:
        return Any
    # Its names are those of the module that declared it, which for a dataclass may be a base class's.
    annotated = (base for base in cls.__mro__ if parameter.name in inspect.get_annotations(base))
    constructed = next(base for base in cls.__mro__ if "__init__" in vars(base))
    owner = next(annotated, constructed) if "__dataclass_fields__" in vars(constructed) else constructed
    names = _TYPE_NAMES | dict(vars(owner)) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"key": parameter.annotation}), names)["key"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


def defaults_of(cls: type) -> dict[str, Any]:
    """The defaults that a config file could hold too."""
    plain = (bool, int, float, str, list, tuple, dict, type(None), Path)
    defaults = {name: key.default for name, key in keys_of(cls).items() if isinstance(key.default, plain)}
    blocks = {name: defaults_of(key.kind) for name, key in keys_of(cls).items() if key.is_block}
    return {name: str(value) if isinstance(value, Path) else value for name, value in defaults.items()} | blocks


def typed(cls: type, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`values` converted to the types that `cls` declares. Raises ConfigError."""
    keys = keys_of(cls)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(cls).parameters.values())
    result = {}
    for name, value in values.items():
        if name in keys and keys[name].is_block:
            if not isinstance(value, keys[name].kind | Mapping):
                key = prefix + name
                raise ConfigError(f"{key} is a block and cannot be set to {show(value)}. Set {key}.KEY=VALUE.", key)
            block = typed(keys[name].kind, _values_of(value), f"{prefix}{name}.")
            result[name] = keys[name].kind(**block)
        elif name in keys:
            try:
                result[name] = _convert(value, keys[name].kind)
            except ValueError:
                raise ConfigError(_mistyped(prefix + name, value, keys[name]), prefix + name) from None
        elif takes_any:
            result[name] = value
        else:
            key = f"{prefix}{name}"
            raise ConfigError(f"{key}={show(value)}: no such key. {suggest(str(name), keys, prefix)}", key)
    for name in keys:
        if keys[name].default is REQUIRED and name not in values:
            raise ConfigError(f"{prefix}{name} has no default. Give it a value.")
    return result


def build(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """An instance of `cls` from config values. Raises InvalidInput."""
    arguments = typed(cls, values, prefix)
    for name, key in keys_of(cls).items():  # type: ignore[arg-type]
        value = arguments.get(name)
        if value is None:
            continue
        if key.is_block:
            build(key.kind, _values_of(value), f"{prefix}{name}.")
        for number in value if isinstance(value, list | tuple) else [value]:
            if isinstance(number, int | float) and (complaint := _out_of_range(number, key)):
                raise InvalidInput(f"{prefix}{name}={show(value)} {complaint}")
    return cls(**arguments)


def parse(text: str, key: Key) -> Any:
    """A flag's number, by the rules of a config value. Raises ValueError."""
    value = _convert(text, key.kind)
    if _out_of_range(value, key):
        raise ValueError
    return value


def _out_of_range(number: float, key: Key) -> str | None:
    if key.at_least is not None and number < key.at_least:
        return f"is too small. Use {show(key.at_least)} or more."
    if key.above is not None and number <= key.above:
        return f"is too small. Use a number above {show(key.above)}."
    if key.at_most is not None and number > key.at_most:
        return f"is too large. Use {show(key.at_most)} or less."
    return None


def show(value: Any) -> str:
    """A value as one would type it on the command line."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _values_of(block: Any) -> Mapping[str, Any]:
    return block if isinstance(block, Mapping) else vars(block)


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if type(value) in arguments:
            return _convert(value, type(value))
        for option in arguments:
            try:
                return _convert(value, option)
            except ValueError:
                continue
        raise ValueError
    if origin is Literal:
        # YAML reads a bare `off` as false, and users write levels such as INFO in capitals.
        word = {False: "off", True: "on"}[value] if isinstance(value, bool) else value
        word = word if word in arguments or not isinstance(word, str) else word.lower()
        if word not in arguments:
            raise ValueError
        return word
    if origin in (list, tuple, Sequence):
        if not isinstance(value, list | tuple):
            raise ValueError
        item_kind = arguments[0] if len({*arguments} - {...}) == 1 else Any
        items = [_convert(item, item_kind) for item in value]
        return tuple(items) if origin is tuple else items
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise ValueError
        return {_convert(k, arguments[0]): _convert(v, arguments[1]) for k, v in value.items()}
    return _convert_scalar(value, kind)


def _convert_scalar(value: Any, kind: Any) -> Any:
    if kind is type(None):
        if value is not None:
            raise ValueError
        return None
    if kind not in _KIND_NAMES:
        return value
    if value is None or isinstance(value, list | tuple | dict):
        raise ValueError
    if kind in (str, Path):
        return kind(str(value).lower() if isinstance(value, bool) else str(value))
    # Text is accepted for every type, since ${oc.env:...} gives nothing else.
    if kind is bool:
        word = str(value).lower()
        if word not in ("true", "false", "1", "0"):
            raise ValueError
        return word in ("true", "1")
    if isinstance(value, bool):
        raise ValueError
    if kind is int and isinstance(value, int):
        return value
    number = float(str(value))  # as text, a whole number beyond all floats is infinity and no OverflowError
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(option) for option in arguments)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in (dict, Mapping):
        return "a mapping of names to values"
    if origin is not None:
        return "a list such as [a,b]"
    return _KIND_NAMES.get(kind, "null")


def _mistyped(name: str, value: Any, key: Key) -> str:
    default = "" if key.default is REQUIRED else f" The default is {show(key.default)}."
    return f"{name}={show(value)} is not valid. Use {_describe(key.kind)}.{default}"
