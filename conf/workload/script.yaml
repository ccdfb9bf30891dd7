# @package _global_
# Your own script, unmodified. `ddp-lab watch -- train.py` chooses this.
workload:
  _target_: ddp_lab.workloads.script.Script
warmup_steps: 1
timeout_s: null
hang_timeout_s: null
