# The real torchrun, on this host.
_target_: ddp_lab.launchers.torchrun.Torchrun
