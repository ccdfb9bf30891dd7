"""LLaVA-OneVision without a download: the dimensions of two published models, and a tiny one."""

from typing import Any

from ddp_lab.workloads.huggingface.names import decoder_shape


def _siglip(layers: int, width: int, mlp: int, heads: int, token_px: int) -> dict[str, Any]:
    return {
        "model_type": "siglip_vision_model",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "image_size": 384,  # of one patch of the any-resolution grid, which is the same for all three
        "patch_size": token_px,
        "vision_use_head": False,
    }


def _llava(vision: dict[str, Any], *, tied: bool = True, **decoder: int) -> dict[str, Any]:
    text = decoder_shape("qwen2", **decoder) | {"max_position_embeddings": 32768, "tie_word_embeddings": tied}
    return {"vision_config": vision, "text_config": text, "tie_word_embeddings": tied}


_TINY_TOWER = _siglip(layers=1, width=32, mlp=64, heads=2, token_px=48)
_SO400M = _siglip(layers=26, width=1152, mlp=4304, heads=16, token_px=14)
SHAPES = {
    "tiny": _llava(_TINY_TOWER, layers=2, width=64, mlp=192, heads=4, kv_heads=2, vocabulary=320),
    "llava-onevision-0.5b": _llava(_SO400M, layers=24, width=896, mlp=4864, heads=14, kv_heads=2, vocabulary=152000),
    "llava-onevision-7b": _llava(
        _SO400M, tied=False, layers=28, width=3584, mlp=18944, heads=28, kv_heads=4, vocabulary=152128
    ),
}
