"""How DeepSpeed's engine writes and reads the files of its checkpoint. Its own way would run any pickled code."""

import pickle
from typing import Any

import torch
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

_PLAIN_CLASSES = [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]


class SafeFiles(TorchCheckpointEngine):  # type: ignore[misc]
    _failure: Exception | None = None

    def save(self, state_dict: dict[str, Any], path: str) -> None:
        """It keeps an error for later, since the other ranks wait in the engine's barrier."""
        try:
            with open(path, "wb") as file:
                torch.save(state_dict, file)
            with torch.serialization.safe_globals(_PLAIN_CLASSES):
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                    raise pickle.PicklingError(*unsafe)
        except (OSError, pickle.PicklingError) as error:
            self._failure = error
        except RuntimeError as error:  # what torch makes of a full disk
            self._failure = error.__context__ if isinstance(error.__context__, OSError) else OSError(0, str(error))

    def raise_what_failed(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def load(self, path: str, map_location: Any = None) -> Any:
        with torch.serialization.safe_globals(_PLAIN_CLASSES):
            return torch.load(path, map_location=map_location, weights_only=True)
