# Open MPI's or MPICH's mpirun. Its settings stand under `mpirun.`.
_target_: ddp_lab.launch.launchers.mpirun.Mpirun
