"""--help: the commands, the options of each group, and each key as its declaration explains it."""

import shutil
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_lab.cli.composer import Composer
from ddp_lab.core import schema
from ddp_lab.core.errors import ConfigError
from ddp_lab.core.job import GROUPS, OVERLAYS, Settings, locate

_COMMANDS = """\
ddp-lab runs a distributed PyTorch job and says whether it is right, how fast it is and why it broke.

  ddp-lab [KEY=VALUE ...] [-m]     one job, or with -m a sweep over KEY=A,B
  ddp-lab watch [KEY=VALUE ...] -- train.py [ARGS]
                                   your own DDP script, unmodified, recorded and diagnosed
  ddp-lab diagnose RUN_DIR         what went wrong, from the folder alone
  ddp-lab compare DIR...           runs and sweeps side by side, with verdicts; --gate 5 fails on a regression
  ddp-lab report DIR... [-o FILE]  the same with charts, as one HTML page
  ddp-lab tune [KEY=VALUE ...] [-- train.py [ARGS]]
                                   predicts, then confirms, the best bucket_cap_mb
  ddp-lab doctor                   which devices, backends, precisions and launchers work here

  ddp-lab workload=reducer bucket_cap_mb=25,100 -m
  ddp-lab workload=sft --help      the keys of another workload

Hydra's flags work too: --cfg job, --config-dir DIR, hydra.run.dir=DIR; see --hydra-help.
"""
_KEY_COLUMN = 36


def render(composer: Composer, config: DictConfig) -> str:
    values: Any = OmegaConf.to_container(config)
    choices = config.hydra.runtime.choices
    lines = [_COMMANDS, "Groups"]
    for group in (*GROUPS, *OVERLAYS):
        if options := composer.options(group):
            lines += _entry(f"{group}={choices.get(group) or 'null'}", ", ".join(options))
    lines += ["", "Keys", *_keys(Settings, values, "")]
    for group in GROUPS:
        with suppress(ConfigError, KeyError, TypeError):
            if keys := list(_keys(locate(values[group]["_target_"], group), values[group], f"{group}.")):
                lines += ["", f"Keys of {group}={choices.get(group)}", *keys]
    return "\n".join(lines)


def _keys(cls: type, values: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, key in schema.keys_of(cls).items():
        if key.is_block:
            yield from _keys(key.kind, values.get(name) or {}, f"{prefix}{name}.")
        else:
            text = f"{key.doc} [{key.limits}]" if key.limits else key.doc
            yield from _entry(f"{prefix}{name}={schema.show(values.get(name, '???'))}", text)


def _entry(head: str, text: str) -> list[str]:
    width = max(100, min(140, shutil.get_terminal_size().columns))
    first = f"  {head}  ".ljust(_KEY_COLUMN)
    return textwrap.wrap(text, width, initial_indent=first, subsequent_indent=" " * _KEY_COLUMN) or [first.rstrip()]
