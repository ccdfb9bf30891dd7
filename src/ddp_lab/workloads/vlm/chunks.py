"""A micro-batch as chunks of rows: how they are encoded, and how they go through the model."""

from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import name_some
from ddp_lab.workloads.data.image_questions import ImageQuestion
from ddp_lab.workloads.huggingface.chat import IGNORED, answer_span, special_tokens
from ddp_lab.workloads.vlm.settings import Objective

Chunk = dict[str, torch.Tensor]
"""The model's inputs, and `targets` [rows, longest answer]: the last tokens, or IGNORED before a row's answer."""
_PROBED_POSITIONS = 2


def default_chunk_size(rows: Sequence[ImageQuestion]) -> int:
    """With images, rows differ so much in length that padding them to each other costs more than it saves."""
    return 1 if any(row.picture for row in rows) else len(rows)


def encode(rows: Sequence[ImageQuestion], processor: Any) -> Chunk:
    """Each chunk goes through the processor by itself, so it holds only its own images, in any model's layout."""
    tokenizer = processor.tokenizer
    texts, starts = zip(*(_render(row, processor) for row in rows), strict=True)
    # As in transformers' own chat code: the tokenizer adds the first token unless the template has written it.
    options = {"add_special_tokens": not (tokenizer.bos_token and texts[0].startswith(tokenizer.bos_token))}
    images = [[row.picture.load()] for row in rows if row.picture]
    try:
        chunk = dict(processor(text=list(texts), images=images or None, padding=True, return_tensors="pt", **options))
    except (ValueError, ArithmeticError) as error:
        raise InvalidInput(
            f"{name_some([row.where for row in rows])}: the model's processor refuses this ({error}). "
            "Check the image's proportions, or remove the row."
        ) from None

    # The processor repeats the image's token, but that is before the answer. So count from the end.
    offsets = tokenizer(list(texts), return_offsets_mapping=True, **options)["offset_mapping"]
    lengths = [
        len(tokens) - next(index for index, (_, end) in enumerate(tokens) if end > start)
        for tokens, start in zip(offsets, starts, strict=True)
    ]
    is_before_answer = torch.arange(max(lengths), 0, -1) > torch.tensor(lengths)[:, None]
    return chunk | {"targets": chunk["input_ids"][:, -max(lengths) :].masked_fill(is_before_answer, IGNORED)}


def loss_terms(chunks: Sequence[Chunk], objective: Objective) -> Any:
    """The rows for the probe, else the answers' tokens. Those stay a tensor, so the host waits for no GPU."""
    if objective == "probe":
        return sum(len(chunk["targets"]) for chunk in chunks)
    return sum((chunk["targets"] != IGNORED).sum() for chunk in chunks)


class Chunked(torch.nn.Module):
    """Runs a forward pass for each chunk, and returns the mean loss of all for one backward pass.

    The loop is inside DDP's forward. Outside it, ranks with different numbers of chunks would broadcast the
    buffers a different number of times, and find_unused_parameters would go by the last chunk alone.
    """

    def __init__(self, vlm: torch.nn.Module, objective: Objective) -> None:
        super().__init__()
        self.vlm, self.objective = vlm, objective

    def forward(self, *chunks: Chunk) -> torch.Tensor:
        sums = torch.stack([self._summed_loss(**chunk) for chunk in chunks])
        return sums.sum() / loss_terms(chunks, self.objective)

    def _summed_loss(self, targets: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        kept = _PROBED_POSITIONS if self.objective == "probe" else targets.shape[1] + 1
        # Some models ignore logits_to_keep, hence the slice.
        logits = self.vlm(**inputs, use_cache=False, logits_to_keep=kept).logits[:, -kept:].float()
        if self.objective == "probe":
            return logits.mean(dim=(1, 2)).sum()
        return torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )


def _render(row: ImageQuestion, processor: Any) -> tuple[str, int]:
    """The chat up to the end of the answer's turn, and the character at which the answer starts."""
    question, token = row.question, str(getattr(processor, "image_token", "<image>"))
    if token in row.answer:
        raise InvalidInput(f"{row.where}: the answer holds {token}, which stands for an image. Remove it.")
    question = question.replace(token, "").strip()  # data made for LLaVA marks the image's place itself
    asked = [{"type": "image"}] * (row.picture is not None) + [{"type": "text", "text": question}]
    user = {"role": "user", "content": asked}
    assistant = {"role": "assistant", "content": [{"type": "text", "text": row.answer}]}
    try:
        prompt = processor.apply_chat_template([user], tokenize=False, add_generation_prompt=True)
        text = processor.apply_chat_template([user, assistant], tokenize=False)
    except TemplateError as error:
        raise InvalidInput(f"{row.where}: the model's chat template refuses this row: {error}") from None
    begin, end = answer_span(text, prompt, row.answer, special_tokens(processor.tokenizer))
    if begin == end:
        raise InvalidInput(f"{row.where}: the model's chat template leaves the answer out. Use a chat model.")
    return text[:end], begin
