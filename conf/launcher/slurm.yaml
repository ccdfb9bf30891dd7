# Queues the job through submitit. Its settings stand under `slurm.`.
_target_: ddp_lab.launch.launchers.slurm.Slurm
