# DeepSpeed's ZeRO, with the extra ddp-lab[deepspeed]. Its keys: strategy=deepspeed --help
_target_: ddp_lab.training.strategies.options.DeepSpeed
