# Nothing is injected.
_target_: ddp_lab.faults.base.NoFault
