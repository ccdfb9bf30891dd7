# @package _global_
defaults:
  - override /precision: bf16_mixed

label: training in bf16_mixed
workload:
  check: training
