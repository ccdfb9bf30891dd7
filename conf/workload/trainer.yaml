# Does transformers.Trainer compute the right thing on these ranks? Its keys: workload=trainer --help
_target_: ddp_lab.workloads.trainer.TrainerConformance
