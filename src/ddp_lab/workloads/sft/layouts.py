"""From examples to the tensors of a batch: a row each with padding, or all in one row."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ddp_lab.workloads.sft.attention import Packing
from ddp_lab.workloads.sft.examples import IGNORED, Example

Data = dict[str, Any]  # the model's arguments, and `targets`


def padded(examples: Sequence[Example], pad_id: int, length: int | None) -> Data:
    lengths = [len(example.tokens) for example in examples]
    shape = (len(examples), length or max(lengths))
    input_ids, targets = torch.full(shape, pad_id), torch.full(shape, IGNORED)
    for row, example in enumerate(examples):
        input_ids[row, : lengths[row]] = torch.from_numpy(example.tokens)
        targets[row, : lengths[row]] = torch.from_numpy(example.targets)
    attention_mask = (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": input_ids, "attention_mask": attention_mask, "targets": targets}


def packed(examples: Sequence[Example]) -> Data:
    """An example's last token has no target, so none is taught to predict the next example."""
    packing = Packing.of([len(example.tokens) for example in examples])
    return {
        "input_ids": torch.from_numpy(numpy.concatenate([example.tokens for example in examples])).long()[None],
        "position_ids": packing.positions[None],
        "packing": packing,
        "targets": torch.from_numpy(numpy.concatenate([example.targets for example in examples])).long()[None],
    }


def labelled_only(data: Data) -> Data:
    """Keeps the targets that count, and adds their places. Found on a GPU, those would make the host wait."""
    targets = data["targets"].flatten()
    labelled = (targets != IGNORED).nonzero()[:, 0]
    return data | {"targets": targets[labelled], "labelled": labelled}
