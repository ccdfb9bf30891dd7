# The rank's batches come late from then on.
_target_: ddp_lab.faults.training.SlowInput
expect: straggler
expect_cause: input
