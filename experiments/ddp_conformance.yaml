# @package _global_
# DDP's reduced gradient against one process's, in every combination of its options. Run it with -m.
defaults:
  - override /workload: mlp

verify: true
warmup_steps: 0
steps: 8  # room for the updates that a loss scaler skips at first
bucket_cap_mb: 0.01  # several buckets
find_unused_parameters: ${workload.add_unused}

hydra:
  sweeper:
    params:
      grad_accum: 1,3
      static_graph: false,true
      workload.add_unused: false,true
      gradient_as_bucket_view: false,true
      comm_hook: none,fp16,bf16,powersgd
      precision: fp32,bf16,fp16,bf16_mixed,fp16_mixed
