# @package _global_
# A vision-language model on deliberately unequal images. Its keys: workload=vlm --help
workload:
  _target_: ddp_lab.workloads.vlm.Vlm
steps: 2
warmup_steps: 0
grad_accum: 8
find_unused_parameters: true
timeout_s: 120
