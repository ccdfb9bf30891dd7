# NCCL on GPUs, gloo on CPUs.
_target_: ddp_lab.distributed.backends.builtin.Auto
