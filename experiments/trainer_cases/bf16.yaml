# @package _global_
defaults:
  - override /precision: bf16

label: training in bf16
workload:
  check: training
