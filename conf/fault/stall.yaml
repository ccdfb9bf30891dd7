# The rank sleeps for good.
_target_: ddp_lab.training.faults.process.Stall
expect: stall
