# @package _global_
# A sharded model gathers its weights in every forward pass, so all ranks must run equally many. Run it with -m.
# The last rank has no images. With chunk_size=null it runs its rows in one pass where the others run two: DDP trains,
# and FSDP hangs. With chunk_size=1 all run two, and both train.
defaults:
  - override /workload: vlm

world_size: 3
grad_accum: 1
hang_timeout_s: 10
workload:
  assignment: text_only

hydra:
  sweeper:
    params:
      strategy: ddp,fsdp
      workload.chunk_size: null,1
