# NCCL on GPUs, gloo on CPUs.
_target_: ddp_lab.backends.builtin.Auto
