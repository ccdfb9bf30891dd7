# @package _global_
# All checks of transformers.Trainer, its training in five precisions, and its environment under two launchers.
# The jobs are in trainer_cases/. Run it with -m.
defaults:
  - override /workload: trainer

hydra:
  sweeper:
    params:
      +experiment/trainer_cases: fp32,bf16,fp16,bf16_mixed,fp16_mixed,torchrun,accelerate
