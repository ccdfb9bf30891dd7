# torch's fully_shard: weights, gradients and optimizer are sharded over all ranks. Its keys: strategy=fsdp --help
_target_: ddp_lab.training.strategies.options.Fsdp
