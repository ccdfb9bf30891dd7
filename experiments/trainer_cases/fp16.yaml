# @package _global_
defaults:
  - override /precision: fp16

label: training in fp16
workload:
  check: training
