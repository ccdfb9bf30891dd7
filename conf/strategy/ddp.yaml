# DistributedDataParallel: every rank holds the whole model. Its keys, such as bucket_cap_mb, are at the top level.
_target_: ddp_lab.training.strategies.options.Ddp
