# One stage of the Ulysses fast path fails on the rank. All ranks must leave that path together.
_target_: ddp_lab.faults.fast_path.FastPathFault
expect: survived
