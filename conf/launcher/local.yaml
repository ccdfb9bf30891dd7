# Forks the ranks on this host from a server that has imported torch.
_target_: ddp_lab.launch.launchers.local.Local
