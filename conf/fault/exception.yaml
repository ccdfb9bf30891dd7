# The rank raises an exception.
_target_: ddp_lab.faults.process.Raise
expect: crash
