# @package _global_
# Fine-tuning with every speed option on. It trains the default tiny model until workload.model names another.
defaults:
  - override /workload: sft

workload:
  padding: packed
  labelled_logits: true
  fused_optimizer: true
  prefetch: true
  balance_tokens: true
  share_prefix: true
  cuda_graphs: true

compile: true
gradient_as_bucket_view: true
# Every bucket costs the host time, and this step leaves it little. On a real cluster, let `tune` choose.
bucket_cap_mb: 256
