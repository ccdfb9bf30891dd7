# A small classifier with dropout, a shared layer and unequal batches. Its keys: workload=mlp --help
_target_: ddp_lab.workloads.mlp.Mlp
