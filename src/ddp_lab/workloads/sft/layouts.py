"""From examples to the tensors of a batch: a row each with padding, or all in one row."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from ddp_lab.workloads.sft.attention import Packing
from ddp_lab.workloads.sft.examples import IGNORED, Example
from ddp_lab.workloads.sft.fast.sizes import Size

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


def packed(examples: Sequence[Example], longest: int | None = None, prefix: int = 0) -> Data:
    """An example's last token has no target, so none is taught to predict the next example.

    The `prefix` is that of `common_prefix`, or shorter. Only the first example brings it.
    """

    def row(parts: list[NDArray[numpy.int32]]) -> torch.Tensor:
        return torch.from_numpy(numpy.concatenate([parts[0], *(part[prefix:] for part in parts[1:])])).long()[None]

    packing = Packing.of([len(example.tokens) for example in examples], longest, prefix)
    return {
        "input_ids": row([example.tokens for example in examples]),
        "position_ids": packing.positions[None],
        "packing": packing,
        "targets": row([example.targets for example in examples]),
    }


def filled(examples: Sequence[Example], size: Size, prefix: int = 0) -> Data:
    """Packed, and brought up to `size` by an example without labels, which adds nothing to any gradient."""
    missing = size.tokens - prefix - sum(len(example.tokens) - prefix for example in examples)
    tokens = numpy.resize(examples[0].tokens, prefix + missing)
    data = packed([*examples, Example(tokens, numpy.full_like(tokens, IGNORED), False)], size.longest, prefix)
    data["position_ids"][0, -missing:] = 0  # it may be longer than the model has positions
    return data | {"packing": data["packing"].with_stretches()}


def labelled_only(data: Data, count: int | None = None) -> Data:
    """Keeps the targets that count, and adds their places. Found on a GPU, those would make the host wait.

    Places without a label make up the `count`.
    """
    targets = data["targets"].flatten()
    is_ignored = targets == IGNORED
    labelled = is_ignored.argsort(stable=True)[: count or len(targets) - int(is_ignored.sum())]
    return data | {"targets": targets[labelled], "labelled": labelled}
