# @package _global_
# Small buckets start reducing early and large ones reduce efficiently: which wins here? Run it with -m.
defaults:
  - override /workload: reducer

workload:
  param_count: 64
  backward_delay_ms: 1
steps: 20

hydra:
  sweeper:
    params:
      bucket_cap_mb: 1,5,25,100,500
