"""The floating-point operations of the matrix products that training on a batch needs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_PER_PRODUCT = 6  # a multiplication and an addition forwards, and twice that backwards


@dataclass(frozen=True)
class FlopCount:
    """A model's multiplications in the forward pass. Looking up an embedding has none."""

    per_token: float  # in the layers
    per_logit_row: int  # in the output layer
    per_pair: dict[int | None, int]  # of a query and a key, summed over the attention layers of each window

    @classmethod
    def of(cls, model: Any) -> "FlopCount":
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        text_model = model if config is model.config else model.get_decoder()  # without a vision tower
        counts = (getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
        experts, routed = next(filter(None, counts), None), getattr(config, "num_experts_per_tok", None)
        routed_share = routed / experts if isinstance(experts, int) and isinstance(routed, int) else 1
        per_token = sum(
            weight.numel() * (routed_share if ".experts." in f"{name}." else 1)
            for name, module in text_model.named_modules()
            if module is not head and not isinstance(module, torch.nn.Embedding)
            for weight in module.parameters(recurse=False)
            if weight.dim() > 1
        )
        per_pair: Counter[int | None] = Counter()
        for window, width in _attention_layers(text_model, config):
            per_pair[window] += width
        return cls(per_token, 0 if head is None else head.weight.numel(), dict(per_pair))

    def of_batch(self, lengths: Sequence[int], prefix: int, logit_rows: int) -> int:
        """`lengths` are the whole examples', of which only the first computes the `prefix` that they share."""
        spared = len(lengths) - 1
        products = self.per_token * (sum(lengths) - spared * prefix) + self.per_logit_row * logit_rows
        for window, width in self.per_pair.items():
            products += width * (sum(_pairs(length, window) for length in lengths) - spared * _pairs(prefix, window))
        return round(_PER_PRODUCT * products)


def _attention_layers(model: torch.nn.Module, config: Any) -> Iterator[tuple[int | None, int]]:
    """Each one's window, and the width of its queries plus that of its values."""
    heads, kinds = getattr(config, "num_attention_heads", None), getattr(config, "layer_types", None)
    for module in model.modules() if heads else ():
        if _is_attention(module) and not any(map(_is_attention, module.children())):
            index = getattr(module, "layer_idx", None)
            slides = not kinds or index is None or kinds[index] == "sliding_attention"
            width = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", None)
            width = width or config.hidden_size // heads
            window = (getattr(config, "sliding_window", None) or None) if slides else None
            yield window, heads * (width + (getattr(module, "v_head_dim", None) or width))


def _is_attention(module: torch.nn.Module) -> bool:
    """transformers has no base class for it. Linear attention pairs no tokens."""
    name = type(module).__name__
    return name.endswith("Attention") and not name.endswith(("LinearAttention", "LightningAttention"))


def _pairs(length: int, window: int | None) -> int:
    """Causal attention: a token meets itself and those before it, as far as the window reaches."""
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach
