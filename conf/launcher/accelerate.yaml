# The real `accelerate launch`, on this host. Its settings stand under `accelerate.`.
_target_: ddp_lab.launch.launchers.accelerate.Accelerate
