# The rank exits with status 0.
_target_: ddp_lab.training.faults.process.ExitEarly
expect: missing_collective
