"""How Hydra reads the lab's YAML files, and its users'."""

import functools
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ddp_lab.cli.overrides import ARGUMENT_LISTS
from ddp_lab.core import schema
from ddp_lab.core.errors import ConfigError, InvalidInput
from ddp_lab.core.frames import PACKAGE
from ddp_lab.core.job import GROUPS, OVERLAYS, Settings, locate
from ddp_lab.workloads.data.text import read_text

MAIN_CONFIG = "config"
_PACKAGE = Path(PACKAGE)
# A wheel has conf/ and experiments/ inside the package, a checkout at its top.
CONF = (_PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent.parent) / "conf"


class LabSource(ConfigSource):
    """A folder of configs. Unlike Hydra's own source it

    - reads any encoding, and names the line of a mistake;
    - fills in the defaults of the class that an option's `_target_` names;
    - applies clusters and experiments to the whole config, with or without `# @package _global_`.
    """

    @staticmethod
    def scheme() -> str:
        return "lab"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(self._locate(config_path))

    def is_config(self, config_path: str) -> bool:
        # A user's folder comes first in the search, and may hold the config.yaml of their own app.
        if config_path.removesuffix(".yaml") == MAIN_CONFIG and self.path != str(CONF):
            return False
        return os.path.isfile(self.file(config_path))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set(os.listdir(self._locate(config_path)))
        found: list[str] = []
        for name in names | ({"experiment"} if not config_path else set()):
            self._list_add_result(found, os.path.join(config_path, name), name, results_filter)
        return sorted(set(found))

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.file(config_path))
        content, package = _read(file, file.stat().st_mtime_ns)
        group = config_path.partition("/")[0]
        if group in OVERLAYS:
            package = package or "_global_"
            # A block whose entries are all commented out is null, and would erase what stands there.
            blocks = ("env", "args", *GROUPS, *(name for name, key in schema.keys_of(Settings).items() if key.is_block))
            content = {key: value for key, value in content.items() if value is not None or key not in blocks}
        if group in GROUPS and package == "_global_" and isinstance(content.get(group), dict):
            content = {**content, group: _with_defaults(content[group], group)}
        elif group in GROUPS:
            content = _with_defaults(content, group)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": package})

    def _locate(self, config_path: str) -> str:
        group, _, rest = config_path.partition("/")
        if group == "experiment" and self.path == str(CONF):
            return os.path.join(CONF.parent, "experiments", rest)
        return os.path.join(self.path, config_path)

    def file(self, config_path: str) -> str:
        stem = self._locate(config_path.removesuffix(".yaml").removesuffix(".yml"))
        return f"{stem}.yml" if not os.path.isfile(f"{stem}.yaml") else f"{stem}.yaml"


def find_key(sources: Iterable[ConfigSource], choices: Mapping[str, str | None], key: str) -> str | None:
    """`file:line` of the chosen overlay or option that sets a dotted key last."""
    for group in reversed((*GROUPS, *OVERLAYS)):
        name = f"{group}/{choices.get(group)}"
        source = next((s for s in sources if isinstance(s, LabSource) and s.is_config(name)), None)
        if source is None:
            continue
        root = yaml.compose(read_text(Path(source.file(name))), yaml.SafeLoader)
        if found := _node_at(root, key.split(".")) or _node_at(root, key.removeprefix(f"{group}.").split(".")):
            return f"{source.file(name)}:{found[0].start_mark.line + 1}"
    return None


def _node_at(node: yaml.Node | None, path: list[str]) -> tuple[yaml.Node, yaml.Node] | None:
    """The key and the value."""
    for name, child in node.value if isinstance(node, yaml.MappingNode) else ():
        if name.value == path[0]:
            return _node_at(child, path[1:]) if path[1:] else (name, child)
    return None


@functools.cache
def _read(file: Path, _modified: int) -> tuple[dict[str, Any], str | None]:
    """The file's content, and the package that its header names."""
    try:
        text = read_text(file)
        header = ConfigSource._get_header_dict(text)
        if not isinstance(root := yaml.compose(text, yaml.SafeLoader), yaml.MappingNode | None):
            raise ConfigError(f"{file}:1: expected `key: value` lines, with a space after each colon.")
        config = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Correct the YAML there."
        raise ConfigError(f"{file}:{line}: {error.problem}. {fix}") from None
    except InvalidInput as error:
        raise ConfigError(str(error)) from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(f"{file}: {str(error).splitlines()[0]}") from None
    assert isinstance(config, DictConfig)
    limit = _node_at(root, ["slurm", "time"])
    if limit and ":" in str(limit[1].value):  # YAML reads 2:00:00 as the number 7200, which Slurm takes for minutes
        config.slurm.time = limit[1].value
    for key in ARGUMENT_LISTS:  # and 1.10 as 1.1, 010 as 8, and no as false
        words = _node_at(root, key.split("."))
        for index, word in enumerate(words[1].value if words and isinstance(words[1], yaml.SequenceNode) else ()):
            if isinstance(word, yaml.ScalarNode) and _is_misread(word.value, OmegaConf.select(config, key), index):
                OmegaConf.update(config, f"{key}.{index}", word.value)
    values = _node_at(root, ["args"])
    for name, word in values[1].value if values and isinstance(values[1], yaml.MappingNode) else ():
        if isinstance(word, yaml.ScalarNode) and "${" not in word.value:
            config.args[name.value] = word.value
    return OmegaConf.to_container(config), header["package"]  # type: ignore[return-value]


def _is_misread(word: str, words: ListConfig, index: int) -> bool:
    value = OmegaConf.to_container(words)[index]  # type: ignore[index]
    return isinstance(value, bool) or str(value) != word


def _with_defaults(option: dict[str, Any], group: str) -> dict[str, Any]:
    target = option.get("_target_")
    try:
        defaults = schema.defaults_of(locate(target, group)) if isinstance(target, str) else {}
    except ConfigError:  # reported when the job is checked, unless only the ranks' interpreter can load it
        return option
    return {"_target_": target, **defaults, **option} if defaults else option
