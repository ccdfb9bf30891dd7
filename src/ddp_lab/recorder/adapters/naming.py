"""The names by which findings speak of a model's modules."""

import re
import weakref
from collections import Counter

from torch import nn

_WRAPPERS = re.compile(r"^(module(\.|$))+|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


class ModuleNames:
    """A name is the same on all ranks of a group, so that ranks which are at different modules can be told."""

    def __init__(self) -> None:
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._counts: Counter[str | None] = Counter()

    def add(self, model: nn.Module, group: str | None) -> None:
        self.models.add(model)
        self._counts[group] += 1
        suffix = f" of model {self._counts[group]}" if self._counts[group] > 1 else ""
        paths = {module: _WRAPPERS.sub("", path).rstrip(".") for path, module in model.named_modules()}
        unwrapped = [module for module, path in paths.items() if not path][-1]
        kind = type(unwrapped).__name__.removeprefix("FSDP")  # fully_shard renames its class
        for module, path in paths.items():
            self._names[module] = f"`{f'{kind}.{path}' if path[:1].isdigit() else path or kind}`{suffix}"

    def get(self, module: nn.Module) -> str | None:
        return self._names.get(module)
