"""What `workload.model` can name. The parent uses this, so it loads no transformers."""

import os
from typing import Any

from ddp_lab.core.errors import NotFound


def decoder_shape(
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


def check_model(name: str, key: str) -> None:
    """Refuse a path that does not exist, before it is mistaken for a hub name."""
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith(".json")
    if is_path and not os.path.exists(os.path.expanduser(name)):
        raise NotFound(f"{key}={name} does not exist. Give a folder, or a hub name such as owner/model.")
