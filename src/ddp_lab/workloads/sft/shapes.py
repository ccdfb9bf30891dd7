"""Models that need no download: the dimensions of published ones, and a tiny one."""

from ddp_lab.workloads.huggingface.names import decoder_shape

SHAPES = {
    "tiny": decoder_shape("llama", layers=2, width=64, mlp=192, heads=4, kv_heads=2, vocabulary=320),
    "smollm2-135m": decoder_shape("llama", layers=30, width=576, mlp=1536, heads=9, kv_heads=3, vocabulary=49152),
    "qwen2.5-1.5b": decoder_shape("qwen2", layers=28, width=1536, mlp=8960, heads=12, kv_heads=2, vocabulary=151936),
}
