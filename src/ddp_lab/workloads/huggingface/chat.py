"""Chats as text and tokens: where an answer stands, and a tokenizer that needs no download."""

import os
from collections.abc import Sequence
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

IGNORED = -100  # the target of a position that is not to be learned
Span = tuple[int, int]  # of characters
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer() -> Any:
    """A token a byte, so it fits any text and any vocabulary of 258 or more. It pads with its end-of-turn token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=_CHAT_TEMPLATE
    )


def special_tokens(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def answer_span(text: str, prompt: str, answer: str, endings: Sequence[str]) -> Span:
    """From the answer's first character in a rendered chat to the end of the special token that closes its turn."""
    # Some templates render a turn differently once another follows it, so the prompt may not be a prefix.
    after = len(os.path.commonprefix([text, prompt]))
    found = text.find(answer, after)
    begin, end = (found, found + len(answer)) if found >= 0 else (after, after)
    closings = [(at, at + len(token)) for token in endings if (at := text.find(token, end)) >= 0]
    if closings and (found < 0 or not text[end : min(closings)[0]].strip()):
        end = min(closings)[1]
    return begin, end
