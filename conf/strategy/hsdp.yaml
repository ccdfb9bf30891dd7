# fully_shard within groups of ranks, which are replicas of each other. Its keys: strategy=hsdp --help
_target_: ddp_lab.training.strategies.options.Hsdp
