# @package _global_
# The reference fine-tuning study. Every speed option is pinned off, so that its figures stay comparable.
defaults:
  - override /workload: sft
  - override /precision: fp32

workload:
  model: ${oc.env:BENCH_MODEL,Qwen/Qwen2.5-1.5B-Instruct}
  dataset: ${oc.env:BENCH_DATASET,openai/gsm8k}
  dataset_config: ${oc.env:BENCH_DATASET_CONFIG,main}
  dataset_split: train
  batch_size: ${oc.env:BENCH_BATCH_SIZE,2}
  max_seq_length: ${oc.env:BENCH_MAX_SEQ_LENGTH,512}
  padding: max_length
  labelled_logits: false
  fused_optimizer: false
  prefetch: false
  balance_tokens: false
  share_prefix: false
  cuda_graphs: false
  learning_rate: ${oc.env:BENCH_LEARNING_RATE,2e-5}
  num_workers: 2
  log_every: ${ddp_lab.updates:${oc.env:BENCH_LOG_FREQ,10},${grad_accum}}

# The BENCH_ variables count micro-batches, and their maximum includes the warm-up.
grad_accum: ${oc.env:BENCH_GRAD_ACCUM,1}
warmup_steps: ${ddp_lab.warmup_updates:${oc.env:BENCH_MAX_STEPS,200},${oc.env:BENCH_WARMUP_STEPS,5},${grad_accum}}
steps: ${ddp_lab.measured_updates:${oc.env:BENCH_MAX_STEPS,200},${oc.env:BENCH_WARMUP_STEPS,5},${grad_accum}}
max_grad_norm: null
compile: false
comm_hook: none
gradient_as_bucket_view: false
static_graph: false
