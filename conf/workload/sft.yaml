# Supervised fine-tuning of a causal language model. Its keys: workload=sft --help
_target_: ddp_lab.workloads.sft.Sft
