# The rank gets SIGKILL.
_target_: ddp_lab.training.faults.process.Kill
expect: crash
