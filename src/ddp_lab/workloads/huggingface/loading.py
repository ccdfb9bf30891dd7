"""Builds a model on every rank, and words transformers' errors for the user."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import transformers

from ddp_lab.core.errors import InvalidInput
from ddp_lab.training.context import Context


def follow_log_level(ctx: Context) -> None:
    transformers.logging.set_verbosity(max(ctx.log.level, transformers.logging.WARNING))


def build_everywhere(
    ctx: Context, build: Callable[[], torch.nn.Module], *, may_download: bool, on_device: bool
) -> torch.nn.Module:
    """Random weights are drawn much faster `on_device`, but are then not the same on a CPU and a GPU."""
    built: list[torch.nn.Module] = []
    if may_download:
        ctx.once_per_node(lambda: built.append(build()))  # the others then find the files in the cache
    if built:
        return built[0]
    with torch.device(ctx.device if on_device else "cpu"):
        return build()


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


@contextmanager
def explaining(setting: str, kind: str, shapes: Iterable[str], local_files_only: bool) -> Iterator[None]:
    """`setting` is key=value, and `kind` what it should name, such as "a causal language model"."""
    try:
        yield
    except (OSError, ValueError) as error:
        cached = " With workload.local_files_only=true it must be in the cache." if local_files_only else ""
        raise InvalidInput(
            f"{setting} cannot be loaded: {first_line(error)}\nGive {kind}'s hub name or folder, or one "
            f"of the shapes that need no download: {', '.join(shapes)}.{cached}"
        ) from error
