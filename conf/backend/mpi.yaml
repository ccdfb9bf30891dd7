# For launcher=mpirun, or srun with an MPI plugin. Its keys: backend=mpi --help
_target_: ddp_lab.distributed.backends.mpi.Mpi
