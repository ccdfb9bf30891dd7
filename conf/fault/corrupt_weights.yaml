# One element of one weight changes on the rank.
_target_: ddp_lab.training.faults.training.CorruptWeights
expect: replica_divergence
