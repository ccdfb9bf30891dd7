# Runs anywhere; GPU tensors go through host memory.
_target_: ddp_lab.distributed.backends.builtin.Gloo
