# @package _global_
# Collectives over a range of sizes, as nccl-tests prints them, or link by link. Its keys: workload=collectives --help
workload:
  _target_: ddp_lab.workloads.collectives.Collectives
steps: 20  # timed calls at each size
warmup_steps: 5
