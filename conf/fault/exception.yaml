# The rank raises an exception.
_target_: ddp_lab.training.faults.process.Raise
expect: crash
