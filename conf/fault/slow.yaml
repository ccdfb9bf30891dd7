# The rank's forward pass is slow from then on.
_target_: ddp_lab.training.faults.training.Slow
expect: straggler
expect_cause: compute
