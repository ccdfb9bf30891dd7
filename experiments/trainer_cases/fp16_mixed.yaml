# @package _global_
defaults:
  - override /precision: fp16_mixed

label: training in fp16_mixed
workload:
  check: training
