# The rank leaves out a backward pass.
_target_: ddp_lab.training.faults.training.SkipBackward
expect: collective_mismatch
