# The rank gets SIGKILL.
_target_: ddp_lab.faults.process.Kill
expect: crash
