"""The random generators that a model or a data set may draw from: Python's, NumPy's and torch's."""

import random
from typing import Any

import numpy
import torch

RandomState = tuple[Any, ...]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> RandomState:
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_device


def restore_random_state(state: RandomState, device: torch.device) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state[3], device)
