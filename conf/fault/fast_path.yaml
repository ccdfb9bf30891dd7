# One stage of the Ulysses fast path fails on the rank. All ranks must leave that path together.
_target_: ddp_lab.workloads.ulysses.fault.FastPathFault
expect: survived
