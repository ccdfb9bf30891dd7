# For GPUs. Ranks that share one talk through sockets.
_target_: ddp_lab.distributed.backends.builtin.Nccl
