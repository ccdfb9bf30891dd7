"""Adds an embedding's gradient into that of the output layer whose weight it shares, row by row.

torch makes a second gradient for the whole vocabulary, of zeros but for those rows, and then a third for the sum.
"""

from typing import Any

import torch

from ddp_lab.workloads.sft.fast.linear import Linear, copied_as


def join_tied_gradients(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if type(embedding) is not torch.nn.Embedding or type(head) is not Linear or embedding.weight is not head.weight:
        return
    if embedding.max_norm is None and not embedding.scale_grad_by_freq and not embedding.sparse:
        embedding.__class__, head.__class__ = _Embedding, _Head
        vars(embedding)["passed_on"] = vars(head)["passed_on"] = []


class _Embedding(torch.nn.Embedding):
    passed_on: list[torch.Tensor]  # the weight on its way to the head, with its place in autograd's graph

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded, weight = _Lookup.apply(self.weight, tokens, self.padding_idx)
        self.passed_on[:] = [weight]
        return embedded

    def __reduce__(self) -> tuple[Any, ...]:
        return copied_as(torch.nn.Embedding, self)


class _Head(Linear):
    passed_on: list[torch.Tensor]

    def trained_weight(self) -> torch.Tensor:
        return self.passed_on.pop() if self.passed_on else self.weight


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, weight: torch.Tensor, tokens: torch.Tensor, pad: int | None) -> tuple[torch.Tensor, ...]:
        node.save_for_backward(tokens)
        node.pad = pad
        return torch.nn.functional.embedding(tokens, weight), weight.detach()

    @staticmethod
    def backward(node: Any, rows: torch.Tensor, of_head: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (tokens,) = node.saved_tensors
        if node.pad is not None:
            rows = rows.masked_fill((tokens == node.pad)[..., None], 0)
        # Only the head has used that output, so nothing else holds its gradient.
        return of_head.index_put_((tokens,), rows, accumulate=True), None, None
