# The rank gets SIGSTOP.
_target_: ddp_lab.faults.process.Freeze
expect: stall
