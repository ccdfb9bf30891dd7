"""Composes configs with Hydra, and turns Hydra's errors into the lab's.

With sweep.py this is all the code that uses Hydra's internals. `@hydra.main` will not do: it runs
the jobs of a sweep one by one, exits 1 for a bad config, and writes into a reused folder.
"""

import argparse
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ddp_lab.cli import resolvers
from ddp_lab.cli.config_source import CONF, MAIN_CONFIG, LabSource
from ddp_lab.cli.overrides import ARGUMENT_LISTS, with_words_as_typed
from ddp_lab.core import VERSION, schema
from ddp_lab.core.errors import ConfigError, suggest
from ddp_lab.core.job import GROUPS, OVERLAYS, Settings, add_import_paths

MAX_SWEEP_JOBS = 10_000  # all are composed, and held, before the first runs


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Hydra's own flags, which here may also stand between overrides."""
    parser = get_args_parser()
    parser.prog, parser.usage = "ddp-lab", "ddp-lab [KEY=VALUE ...] [-m]; see --help"
    (shown,) = (action for action in parser._actions if action.dest == "version")
    shown.version = f"ddp-lab {VERSION}, with {shown.version}"  # type: ignore[attr-defined]
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
        key = name if name in (*schema.keys_of(Settings), *GROUPS, *OVERLAYS) else "KEY"
        raise ConfigError(f"{unknown[0]} is no flag of ddp-lab. Write settings as {key}=VALUE; --help lists them.")
    return flags


def expose(config: DictConfig) -> None:
    """Let ${hydra:...} resolve against this config."""
    HydraConfig.instance().set_config(config)
    OmegaConf.set_readonly(config.hydra, False)


def task_overrides(config: DictConfig) -> list[str]:
    """The overrides as they were typed, with no interpolation resolved."""
    return OmegaConf.to_container(config.hydra.overrides.task)  # type: ignore[return-value]


class Composer:
    def __init__(
        self, config_dir: str | None = None, config_name: str | None = None, values: Mapping[str, object] | None = None
    ) -> None:
        self._values = values or {}
        version.setbase("1.3")
        resolvers.register()
        Plugins.instance().register(LabSource)
        ConfigStore.instance().store("settings", schema.defaults_of(Settings), provider="ddp_lab")
        search_path = create_config_search_path(f"lab://{CONF}")
        self.import_paths: tuple[str, ...] = (os.getcwd(),)
        if config_dir is not None:
            folder = Path(config_dir).expanduser().absolute()
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {config_dir} is not a folder.")
            # First, so that an option which a later release adds never replaces the user's own.
            search_path.prepend("command-line", f"lab://{folder}", SearchPathQuery(provider="main"))
            self.import_paths = (str(folder), *self.import_paths)
        add_import_paths(self.import_paths)
        self.config_name = config_name or MAIN_CONFIG
        self.loader = ConfigLoaderImpl(search_path)
        self.hydra = Hydra("ddp_lab", self.loader)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.explaining_errors():
            config = self._with_values(self.loader.load_configuration(self.config_name, list(overrides), mode))
            if RunMode.MULTIRUN in (mode, config.hydra.mode):
                self._check_sweep(config)
            return config

    def compose_sweep(self, overrides: Sequence[str]) -> DictConfig:
        """What all jobs of a sweep share. With fault=kill,stall it has no fault, so fault.rank is checked per job."""
        lenient = [
            f"++{text}" if text.startswith(tuple(f"{group}." for group in GROUPS)) else text for text in overrides
        ]
        config = self.compose(lenient, RunMode.MULTIRUN)
        typed = dict(zip(lenient, overrides, strict=True))
        config.hydra.overrides.task = [typed[text] for text in task_overrides(config)]
        return config

    def compose_job(self, master: DictConfig, overrides: Sequence[str]) -> DictConfig:
        """One job of the sweep that `master` describes."""
        with self.explaining_errors():
            return self._with_values(self.loader.load_sweep_config(master, list(overrides)))

    def _with_values(self, config: DictConfig) -> DictConfig:
        for key, value in self._values.items():
            typed = OmegaConf.select(config, key) if _is_typed(key, task_overrides(config)) else None
            if isinstance(value, list) and typed is not None:  # as with a sweep over more arguments for a script
                if not isinstance(typed, ListConfig):
                    raise ConfigError(f"{key}={schema.show(typed)} is no list. Write it as '{key}=[A,B]'.")
                value = [*value, *OmegaConf.to_container(typed)]  # type: ignore[misc]
            OmegaConf.update(config, key, value)
        return config

    def _check_sweep(self, config: DictConfig) -> None:
        """Before Hydra's own sweeper lists every job. Others draw as many as they are told to."""
        if not config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            return
        expose(config)
        params = config.hydra.sweeper.params or {}
        for key in params:
            if str(key).lstrip("+") in ARGUMENT_LISTS and isinstance(params[key], str):
                params[key] = with_words_as_typed(OmegaConf.to_container(params)[key])  # type: ignore[index]
        texts = [*(f"{key}={value}" for key, value in params.items()), *task_overrides(config)]
        overrides = OverridesParser.create(self.loader).parse_overrides(texts)
        last = {override.get_key_element(): override for override in overrides}  # a typed one replaces an overlay's
        swept = {key: _count_values(override) for key, override in last.items() if override.is_discrete_sweep()}
        if math.prod(count or 1 for count in swept.values()) > MAX_SWEEP_JOBS:
            keys = " by ".join(key.lstrip("+") for key, count in swept.items() if count > 1)
            raise ConfigError(
                f"The sweep over {keys} has more than {MAX_SWEEP_JOBS:,} jobs, which is the limit. "
                "Use fewer values, or split it into several sweeps."
            )

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)

    def inform(self, flags: argparse.Namespace, overrides: list[str]) -> bool:
        """Serve Hydra's flags that run nothing, if one was given."""
        with self.explaining_errors():
            if flags.hydra_help:
                self.hydra.hydra_help(self.config_name, get_args_parser(), flags)
            elif flags.cfg:
                self.hydra.show_cfg(self.config_name, overrides, flags.cfg, flags.package, flags.resolve)
            elif flags.info:
                self.hydra.show_info(flags.info, self.config_name, overrides)
            elif flags.shell_completion:
                self.hydra.shell_completion(self.config_name, flags.overrides)
            else:
                return False
        return True

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise ConfigError(self._explain(error)) from None

    def _explain(self, error: Exception) -> str:
        text, cause = str(error), error.__cause__
        if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            own = f" Your own is found with --config-dir DIR, as DIR/{group}/{name}.yaml." if group in OVERLAYS else ""
            return f"{group}={name}: no such option. {suggest(name, self.options(group))}{own}"
        override = re.search(r"To append to your config use \+(([^=]*)=.*)", text)
        if override and isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.parent_node is not None:
            line, key = override.groups()
            root = cause.parent_node._get_root()
            known = [
                *_dotted_keys(OmegaConf.to_container(root), key.startswith("hydra.")),
                *GROUPS,
                *OVERLAYS,
            ]
            return f"{line}: no such key. {_suggest_key(key, known)}"
        if "add --multirun" in text or "requires --multirun" in text:
            line = text.partition("'")[2].splitlines()[0].rpartition("'")[0]
            return f"{line} has several values. Add -m to sweep over them, or quote them to make one text."
        details = [
            part.split("\n    full_key")[0].split("\nConfig search path")[0] for part in (text, str(cause or ""))
        ]
        if key := getattr(error, "full_key", None):
            details.insert(0, str(key))
        return ": ".join(part.strip() for part in details if part.strip())


def _is_typed(key: str, overrides: Sequence[str]) -> bool:
    """By its own name, or within a mapping for its parent."""
    return any(text.lstrip("+").startswith((f"{key}=", f"{key.rpartition('.')[0]}={{")) for text in overrides)


def _count_values(sweep: Override) -> int:
    """Counts no further than is needed to refuse it."""
    values = sweep.value()
    if isinstance(values, RangeSweep) and not values.step:
        raise ConfigError(f"{sweep.input_line} has a step of 0, and so no end. Give another.")
    each = values.range() if isinstance(values, RangeSweep) else sweep.sweep_iterator()  # that one would shuffle all
    return sum(1 for _ in itertools.islice(each, MAX_SWEEP_JOBS + 1))


def _dotted_keys(node: object, with_hydra: bool, prefix: str = "") -> Iterator[str]:
    if not isinstance(node, dict):
        yield prefix.removesuffix(".")
        return
    for name, child in node.items():
        if not str(name).startswith("_") and (with_hydra or prefix or name != "hydra"):
            yield from _dotted_keys(child, with_hydra, f"{prefix}{name}.")


def _suggest_key(key: str, known: list[str]) -> str:
    group, _, leaf = key.rpartition(".")
    if elsewhere := [other for other in known if other.rpartition(".")[2] == leaf]:
        return f"Did you mean {elsewhere[0]}?"
    if siblings := [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == group]:
        return suggest(leaf, siblings, f"{group}." if group else "")
    if group in GROUPS:
        return f"This {group} has no keys. Choose another with {group}=NAME."
    return suggest(key, known)
