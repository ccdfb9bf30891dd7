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

compile: true
gradient_as_bucket_view: true
