# The rank sleeps for good.
_target_: ddp_lab.faults.process.Stall
expect: stall
