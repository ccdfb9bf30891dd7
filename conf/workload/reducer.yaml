# @package _global_
# How DDP buckets gradients and overlaps their reduction. Its keys: workload=reducer --help
workload:
  _target_: ddp_lab.workloads.reducer.Reducer
steps: 5
warmup_steps: 3
gradient_as_bucket_view: true
timeout_s: 90
log_buckets: true
