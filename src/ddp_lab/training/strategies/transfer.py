"""Moves a model's and an optimizer's tensors to and from a checkpoint, whether either side has them whole or sharded.

In state.pt a sharded tensor has only its outline, a tensor on the meta device. Its values are in the folder of
shards, in the format of torch.distributed.checkpoint, as `model.NAME` or `optimizer.NAME.KEY`.
"""

import itertools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ddp_lab.core.errors import InvalidInput
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.training.shards import fill

State = dict[str, Any]
_Change = Callable[[str, torch.Tensor, torch.Tensor | None], torch.Tensor]
# All that the index of a folder of tensors is made of, beside torch's dtypes.
_INDEX_CLASSES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
    *("TensorProperties", "_MEM_FORMAT_ENCODING", "_StorageInfo", "Size", "_get_layout", "PosixPath"),
}
_INDEX_MODULES = {
    *("torch", "torch.serialization", "pathlib", "pathlib._local"),
    *("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem"),
}


def outline(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def without_shards(state: State) -> State:
    return map_tensors(lambda tensor: outline(tensor) if isinstance(tensor, DTensor) else tensor, state)


def save_shards(module: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    """A collective. Raises OSError on all ranks if any cannot write."""
    shards = {}

    def collect(name: str, tensor: torch.Tensor, owner: torch.Tensor | None) -> torch.Tensor:
        if isinstance(tensor, DTensor):
            if owner is None or owner.shape != tensor.shape:
                raise InvalidInput(
                    f"{name} is sharded, but not as its parameter is, so no job could resume from it. "
                    "Use an optimizer whose state has its parameters' shapes, such as AdamW."
                )
            shards[name] = tensor
        return tensor

    _map_state(collect, {"model": module.state_dict(), "optimizer": optimizer.state_dict()}, module, optimizer)
    try:
        dcp.save(shards, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        failure = next(iter(error.failures.values()))[0]
        # torch.save makes a RuntimeError of a full disk.
        raise OSError(0, str(failure)) if isinstance(failure, RuntimeError) else failure from None


def load(
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    outlines: State,
    saved: State | None,
    folder: Path,
    device: torch.device,
) -> None:
    """A collective. Only rank 0 has what was `saved` in state.pt, so that the others need not see that file."""
    sources: dict[str, torch.Tensor] = {}
    if saved is not None:
        _map_state(lambda name, tensor, _: sources.setdefault(name, tensor), saved, module, optimizer)
    sharded = [{name for name, tensor in sources.items() if tensor.is_meta}]
    dist.broadcast_object_list(sharded, src=0)
    from_shards: dict[str, torch.Tensor] = {}

    # A tensor at a time and in place, so that there is never a second model on the device.
    def receive(name: str, tensor: torch.Tensor, owner: torch.Tensor | None) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if owner is None or owner.shape != tensor.shape:
            target = torch.empty_like(tensor, device=device)
        else:
            target = owner if name.startswith("model.") else torch.empty_like(owner, dtype=tensor.dtype)
        if name in sharded[0]:
            return from_shards.setdefault(name, target)
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if saved is not None:
            buffer.copy_(sources[name])
        dist.broadcast(buffer.view(-1).view(torch.uint8), src=0)
        return fill(target, buffer)

    state = _map_state(receive, outlines, module, optimizer)
    if from_shards:
        dcp.load(from_shards, storage_reader=_Reader(folder))
    module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def _map_state(change: _Change, state: State, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> State:
    """`change` gets each tensor's name, the tensor, and the model's tensor that it belongs to, if any."""

    def changed(name: str, value: Any, owner: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return change(name, value, owner)
        numbers = itertools.count()
        return map_tensors(lambda tensor: change(f"{name}.{next(numbers)}", tensor, None), value)

    current, names = module.state_dict(), {parameter: name for name, parameter in module.named_parameters()}
    parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
    model = state["model"].copy()
    for name, value in state["model"].items():
        model[name] = changed(f"model.{name}", value, current[name])
    result = {
        key: changed(f"optimizer.{key}", value, None) for key, value in state["optimizer"].items() if key != "state"
    }
    result["state"] = {}
    for index, values in state["optimizer"].get("state", {}).items():
        owner = parameters.get(index)
        prefix = f"optimizer.{names.get(owner, index)}"  # type: ignore[arg-type]
        if isinstance(values, dict):
            result["state"][index] = {key: changed(f"{prefix}.{key}", value, owner) for key, value in values.items()}
        else:
            result["state"][index] = changed(prefix, values, None)
    return {"model": model, "optimizer": result}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and (module not in _INDEX_MODULES or name not in _INDEX_CLASSES):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's own reader unpickles whatever the index holds."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self._index = _IndexUnpickler(file).load()

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._index
