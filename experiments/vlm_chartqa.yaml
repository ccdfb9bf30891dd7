# @package _global_
# The full-size imbalance study: rank 0 gets ChartQA's largest charts, and the others its smallest.
# It needs a GPU of more than 80 GB for each rank.
defaults:
  - override /workload: vlm
  - override /backend: nccl
  - override /precision: bf16

workload:
  model: llava-hf/llava-onevision-qwen2-7b-ov-hf
  dataset: HuggingFaceM4/ChartQA
  dataset_split: train
  gradient_checkpointing: true
  trace_chunks: true

world_size: 4
gradient_as_bucket_view: true
