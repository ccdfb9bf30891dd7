# @package _global_
defaults:
  - override /launcher: accelerate

label: environment under accelerate
workload:
  check: environment
