# The rank's batches come late from then on.
_target_: ddp_lab.training.faults.training.SlowInput
expect: straggler
expect_cause: input
