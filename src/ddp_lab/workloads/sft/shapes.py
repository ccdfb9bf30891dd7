"""Models that need no download: the dimensions of published ones, and a tiny one."""

import os
from typing import Any

from ddp_lab.errors import InvalidInput


def _shape(
    model_type: str, layers: int, width: int, mlp: int, heads: int, kv_heads: int, vocabulary: int
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }


SHAPES = {
    "tiny": _shape("llama", layers=2, width=64, mlp=192, heads=4, kv_heads=2, vocabulary=320),
    "smollm2-135m": _shape("llama", layers=30, width=576, mlp=1536, heads=9, kv_heads=3, vocabulary=49152),
    "qwen2.5-1.5b": _shape("qwen2", layers=28, width=1536, mlp=8960, heads=12, kv_heads=2, vocabulary=151936),
}


def check_model(name: str, key: str) -> None:
    """Refuse a path that does not exist, before it is mistaken for a hub name."""
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith(".json")
    if is_path and not os.path.exists(os.path.expanduser(name)):
        raise InvalidInput(f"{key}={name} does not exist. Give a folder, or a hub name such as owner/model.")
