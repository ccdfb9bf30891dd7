# @package _global_
# Injects every fault on four ranks and scores the diagnosis. Run it with -m.
defaults:
  - override /workload: sft

world_size: 4
steps: 10
warmup_steps: 1
hang_timeout_s: 5

hydra:
  sweeper:
    params:
      fault: >-
        exception,kill,freeze,stall,exit_early,oom,skip_backward,wrong_shape,wrong_dtype,'nan',
        corrupt_weights,duplicate_data,slow,slow_input
