# @package _global_
defaults:
  - override /launcher: torchrun

label: environment under torchrun
workload:
  check: environment
