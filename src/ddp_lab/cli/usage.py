"""--help: the commands, the options of each group, and each key as its declaration explains it."""

import shutil
import textwrap
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_lab.cli.composer import Composer
from ddp_lab.core import schema
from ddp_lab.core.errors import ConfigError
from ddp_lab.core.job import GROUPS, OVERLAYS, Settings, locate
from ddp_lab.workloads.script import LOOP_KEYS

_GENERAL = """\
usage: ddp-lab [KEY=VALUE ...] [-m]
       ddp-lab COMMAND ...

Run a distributed PyTorch job, and say whether it is right, how fast it is and
why it broke. With -m, sweep over KEY=A,B.

  ddp-lab workload=reducer bucket_cap_mb=25,100 repeat=auto -m
  ddp-lab workload=sft --help      the keys of another workload

Commands, each with its own --help
  watch      run your own script or command, recorded and diagnosed
  verify     check that your script computes on N ranks what it does on one
  diagnose   say what went wrong in a job
  compare    judge runs and sweeps, and fail on a regression
  report     the same with charts, as one HTML page
  tune       predict, then confirm, the best bucket_cap_mb
  doctor     try which devices, backends and launchers work here

Hydra's flags work too, such as --cfg job and --config-dir; see --hydra-help.
"""
_WATCH = """\
usage: ddp-lab watch [KEY=VALUE ...] [-m] -- train.py [ARGS]
       ddp-lab watch [KEY=VALUE ...] [-m] -- -m MODULE [ARGS]
       ddp-lab watch [KEY=VALUE ...] [-m] -- COMMAND [ARGS]

Run your own script unmodified, and say whether it is right, how fast it is and
why it broke. A COMMAND, such as torchrun, starts its ranks itself.

  ddp-lab watch world_size=4 -- train.py --lr 0.1
  ddp-lab watch +args.bs=16,64 repeat=auto -m -- train.py --batch-size {bs}
"""
_KEY_COLUMN = 28


def render(composer: Composer, config: DictConfig) -> str:
    values: Any = OmegaConf.to_container(config)
    choices = config.hydra.runtime.choices
    is_script = choices.workload == "script"
    left_out = ("workload", "fault", "precision", "backend", "strategy", *LOOP_KEYS) if is_script else ()
    lines = [_WATCH if is_script else _GENERAL, "Groups"]
    for group in (*GROUPS, *OVERLAYS):
        if group not in left_out and (options := composer.options(group)):
            lines += _entry(f"{group}={choices.get(group) or 'null'}", ", ".join(options))
    lines += ["", "Keys", *_keys(Settings, values, "", left_out)]
    for group in (group for group in GROUPS if group == "workload" or group not in left_out):
        with suppress(ConfigError, KeyError, TypeError):
            if keys := list(_keys(locate(values[group]["_target_"], group), values[group], f"{group}.")):
                lines += ["", f"Keys of {group}={choices.get(group)}", *keys]
    return "\n".join(lines)


def _keys(cls: type, values: dict[str, Any], prefix: str, left_out: Collection[str] = ()) -> Iterator[str]:
    for name, key in schema.keys_of(cls).items():
        if name in left_out:
            continue
        if key.is_block:
            yield from _keys(key.kind, values.get(name) or {}, f"{prefix}{name}.")
        else:
            text = f"{key.doc} [{key.limits}]" if key.limits else key.doc
            yield from _entry(f"{prefix}{name}={schema.show(values.get(name, '???'))}", text)


def _entry(head: str, text: str) -> list[str]:
    width, indent = max(60, min(120, shutil.get_terminal_size().columns)), " " * _KEY_COLUMN
    first, *rest = textwrap.wrap(text, width - _KEY_COLUMN) or [""]
    fits = len(head) + 4 <= _KEY_COLUMN
    lines = [f"  {head}".ljust(_KEY_COLUMN) + first] if fits else [f"  {head}", indent + first]
    return [line.rstrip() for line in (*lines, *(indent + more for more in rest)) if line.strip()]
