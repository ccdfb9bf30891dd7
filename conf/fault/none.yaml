# Nothing is injected.
_target_: ddp_lab.training.faults.base.NoFault
