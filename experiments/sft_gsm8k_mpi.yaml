# @package _global_
# The reference fine-tuning study, with mpirun as the launcher and MPI as the backend.
defaults:
  - sft_gsm8k
  - override /launcher: mpirun
  - override /backend: mpi
