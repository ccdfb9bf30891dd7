# @package _global_
# What a parameter outside the graph costs. The job with neither option fails, as DDP does. Run it with -m.
defaults:
  - override /workload: reducer

workload:
  add_unused: true
  backward_delay_ms: 1

hydra:
  sweeper:
    params:
      find_unused_parameters: false,true
      static_graph: false,true
