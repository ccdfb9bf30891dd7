# An allocation fails under a limit on that rank alone.
_target_: ddp_lab.training.faults.process.OutOfMemory
expect: crash
expect_cause: out_of_memory
