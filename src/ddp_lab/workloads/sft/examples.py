"""From conversations to tokens, with only the assistant's turns labelled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from jinja2 import TemplateError
from numpy.typing import NDArray

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.conversations import Conversation
from ddp_lab.workloads.huggingface.chat import IGNORED, Span, answer_span, special_tokens


@dataclass(frozen=True)
class Example:
    tokens: NDArray[numpy.int32]
    targets: NDArray[numpy.int32]  # the token after each, or IGNORED where that is not to be learned
    truncated: bool

    @property
    def label_count(self) -> int:
        return int((self.targets != IGNORED).sum())


def tokenize(conversations: Sequence[Conversation], tokenizer: Any, max_length: int) -> list[Example]:
    """Labels go by position and never by token id, since the pad token may be the end-of-turn token."""
    if not tokenizer.is_fast:
        raise InvalidInput("The tokenizer gives no character offsets. Name a fast one with workload.tokenizer.")
    render = _with_template if tokenizer.chat_template else _without_template
    endings = special_tokens(tokenizer)
    examples = []
    for start in range(0, len(conversations), 1024):  # offsets take much memory
        rendered = [render(conversation, tokenizer, endings) for conversation in conversations[start : start + 1024]]
        # A chat template writes the special tokens itself.
        encoded = tokenizer(
            [text for text, _ in rendered],
            add_special_tokens=not tokenizer.chat_template,
            return_offsets_mapping=True,
            verbose=False,
        )
        for ids, offsets, (_, spans) in zip(encoded["input_ids"], encoded["offset_mapping"], rendered, strict=True):
            tokens, bounds = numpy.array(ids[:max_length], numpy.int32), numpy.array(offsets[:max_length])
            labelled = numpy.zeros(len(tokens), bool)
            for begin, end in spans:
                labelled |= (bounds[:, 1] > begin) & (bounds[:, 0] < end)
            targets = numpy.append(numpy.where(labelled, tokens, IGNORED)[1:], IGNORED).astype(numpy.int32)
            examples.append(Example(tokens, targets, truncated=len(ids) > max_length))
    return examples


def common_prefix(examples: Sequence[Example]) -> int:
    """How many tokens all begin with, such as a system prompt's, before any has a target. Each must have a label."""
    prefix = examples[0].tokens
    for example in examples:
        own, targets = example.tokens[: len(prefix)], example.targets[: len(prefix)]
        ends = numpy.flatnonzero((own != prefix[: len(own)]) | (targets != IGNORED))
        prefix = prefix[: ends[0]] if len(ends) else prefix
    return len(prefix)


def _with_template(conversation: Conversation, tokenizer: Any, endings: list[str]) -> tuple[str, list[Span]]:
    def render(messages: Sequence[dict[str, str]], prompt: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=prompt)
        except TemplateError as error:
            raise InvalidInput(f"{conversation.where}: the model's chat template refuses this row: {error}") from None

    messages = conversation.messages
    text = render(messages)
    return text, [
        answer_span(text, render(messages[:index], prompt=True), message["content"], endings)
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def _without_template(conversation: Conversation, tokenizer: Any, endings: list[str]) -> tuple[str, list[Span]]:
    text, spans = "", []
    for message in conversation.messages:
        text += f"{message['role'].capitalize()}:\n"
        begin = len(text)
        text += message["content"]
        if message["role"] == "assistant":
            text += tokenizer.eos_token or "\n"
            spans.append((begin, len(text)))
        text += "\n"
    return text.removesuffix("\n"), spans
