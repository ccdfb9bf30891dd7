# The rank gets SIGSTOP.
_target_: ddp_lab.training.faults.process.Freeze
expect: stall
