# @package _global_
# The all-to-all of sequence-parallel attention: checked, then timed. Its keys: workload=ulysses --help
workload:
  _target_: ddp_lab.workloads.ulysses.UlyssesStudy
seed: 2026
timeout_s: 180
