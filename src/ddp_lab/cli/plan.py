"""From a composed config to a checked Job, and from that to its run folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_tb
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from ddp_lab.cli.composer import Composer, expose, task_overrides
from ddp_lab.cli.config_source import find_key
from ddp_lab.core import placeholders, schema
from ddp_lab.core.errors import ConfigError, InvalidInput, NotFound
from ddp_lab.core.frames import nearest_line
from ddp_lab.core.job import GROUPS, OVERLAYS, Job, Option, locate
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.secrets import Secrets
from ddp_lab.distributed.backends.base import Backend
from ddp_lab.launch.launchers.base import Exporter, Launch, Launcher
from ddp_lab.training.workload import Program, Workload, modules_to_preload

_BASES: dict[str, type] = {"workload": Workload, "backend": Backend, "launcher": Launcher}


@dataclass(frozen=True)
class Plan:
    config: DictConfig
    job: Job
    preload: tuple[str, ...] = ()
    program: tuple[str, ...] | None = None
    refusal: InvalidInput | None = None  # why the job is invalid, though it composes

    @property
    def launcher(self) -> Launcher | None:
        return None if self.refusal else self.job.launcher.build()

    def warm_up(self) -> None:
        """Let the launcher get ready while the rest of a sweep is composed."""
        if launcher := self.launcher:
            launcher.warm_up(Launch(self.job, RunFolder(Path()), {}, self.preload, self.program))

    def write(self, path: Path) -> Launch:
        """Fill a claimed folder with what Hydra would put there, and with job.json."""
        secrets, folder = Secrets(os.environ), RunFolder(path.absolute())
        hidden = secrets.hide(self.job.to_dict())
        config: Any = OmegaConf.to_container(self.config, enum_to_str=True)
        config["hydra"]["runtime"]["output_dir"] = str(folder.path)
        config = secrets.hide(config)
        hydra = config.pop("hydra")
        parts = {"config": config, "hydra": {"hydra": hydra}, "overrides": hydra["overrides"]["task"]}
        if hydra["output_subdir"] is not None:
            folder.write_hydra(hydra["output_subdir"], {name: _yaml(part) for name, part in parts.items()})
        folder.write_job(hidden)
        return Launch(self.job, folder, secrets.carriers(), self.preload, self.program)


def plan(composer: Composer, config: DictConfig) -> Plan:
    """Raises ConfigError for an unknown key or a value of the wrong type."""
    try:
        return _plan(composer, config)
    except ConfigError as error:
        typed_in = any(text.lstrip("+").startswith(f"{error.key}=") for text in task_overrides(config))
        if (
            error.key
            and not typed_in
            and (where := find_key(composer.loader.get_sources(), config.hydra.runtime.choices, error.key))
        ):
            raise ConfigError(f"{where}: {error}") from None
        raise


def _plan(composer: Composer, config: DictConfig) -> Plan:
    expose(config)
    with composer.explaining_errors():
        keys = [str(key) for key in config if key != "hydra"]
        data: Any = {key: _resolved(config[key]) for key in keys}
        data["env"] = (
            {**_resolved(config.hydra.job.env_set), **data["env"]}
            if isinstance(data.get("env"), dict)
            else data.get("env")
        )
    choices = config.hydra.runtime.choices
    for group in GROUPS:
        if isinstance(data.get(group), dict):
            data[group]["_name_"] = choices.get(group) or group
    data["origin"] = {
        "overrides": task_overrides(config),
        "import_paths": composer.import_paths,
        **{overlay: choices.get(overlay) for overlay in OVERLAYS},
    }
    job = Job.from_dict(data)
    classes = {group: _checked_class(job, getattr(job, group)) for group in GROUPS}
    is_script = issubclass(classes["workload"] or Workload, Program)
    placeholders.check_use(list(map(str, job.workload.arguments.get("args", ()))) if is_script else [], job.args)
    try:
        job.validate()
        options = {group: _build_and_check(job, getattr(job, group)) for group, cls in classes.items() if cls}
    except InvalidInput as refusal:
        return Plan(config, job, refusal=refusal)
    workload = options.get("workload")
    program = tuple(workload.arguments(job)) if isinstance(workload, Program) else None
    return Plan(config, job, modules_to_preload(classes["workload"] or Workload), program)


def _build_and_check(job: Job, option: Option) -> object:
    built = None
    try:
        built = option.build()
        if hasattr(built, "check"):
            built.check(job)
    except NotFound:
        if not isinstance(job.launcher.build(), Exporter):  # else the ranks have another machine's files
            raise
    except InvalidInput:
        raise
    except Exception as error:  # a user's class may refuse its arguments in any way
        where = nearest_line((f.f_code.co_filename, line) for f, line in reversed(list(walk_tb(error.__traceback__))))
        raise InvalidInput(f"{option.group}={option.name} refuses its keys at {where}: {error!r}") from None
    return built


def _checked_class(job: Job, option: Option) -> type | None:
    """The option's class, or None if only the ranks' interpreter can load it, and so must check it."""
    try:
        cls = locate(option.target, option.group)
    except ConfigError as error:
        if job.python is not None and option.group != "launcher" and isinstance(error.__cause__, ImportError):
            return None
        raise
    base = _BASES.get(option.group, object)
    if not issubclass(cls, base):
        raise ConfigError(
            f"{option.group}._target_={option.target} is no {option.group}. Derive it from {base.__name__}."
        )
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise ConfigError(f"{option.group}._target_={option.target} is incomplete. Define {', '.join(missing)}.")
    schema.typed(cls, option.arguments, f"{option.group}.")
    return cls


def _resolved(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def _yaml(data: object) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)  # ten times as fast as OmegaConf's
    try:
        return yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True)
    except UnicodeEncodeError:  # a file's name that is no UTF-8, which only the slow dumper can escape
        return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
