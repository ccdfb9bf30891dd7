# Your own torchrun, srun or mpirun has started the ranks. This is recognised without being named.
_target_: ddp_lab.launch.launchers.external.External
