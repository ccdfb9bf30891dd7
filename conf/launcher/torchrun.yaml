# The real torchrun, on this host or on `torchrun.hosts`.
_target_: ddp_lab.launch.launchers.torchrun.Torchrun
