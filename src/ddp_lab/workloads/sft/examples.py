"""From conversations to tokens, with only the assistant's turns labelled."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from jinja2 import TemplateError
from numpy.typing import NDArray

from ddp_lab.data.conversations import Conversation
from ddp_lab.errors import InvalidInput

IGNORED = -100
_Span = tuple[int, int]  # of characters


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
    endings = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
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


def _with_template(conversation: Conversation, tokenizer: Any, endings: list[str]) -> tuple[str, list[_Span]]:
    """Each span runs from an assistant's first character to the end of the special token that closes its turn."""

    def render(messages: Sequence[dict[str, str]], prompt: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=prompt)
        except TemplateError as error:
            raise InvalidInput(f"{conversation.where}: the model's chat template refuses this row: {error}") from None

    messages = conversation.messages
    text, spans = render(messages), []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        # Some templates render a turn differently once another follows it, so the prompt may not be a prefix.
        after = len(os.path.commonprefix([text, render(messages[:index], prompt=True)]))
        found = text.find(message["content"], after)
        begin, end = (found, found + len(message["content"])) if found >= 0 else (after, after)
        closings = [(at, at + len(token)) for token in endings if (at := text.find(token, end)) >= 0]
        if closings and (found < 0 or not text[end : min(closings)[0]].strip()):
            end = min(closings)[1]
        spans.append((begin, end))
    return text, spans


def _without_template(conversation: Conversation, tokenizer: Any, endings: list[str]) -> tuple[str, list[_Span]]:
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
