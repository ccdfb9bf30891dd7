# @package _global_
# One host with eight GPUs.
defaults:
  - override /launcher: local
  - override /backend: nccl

world_size: 8  # a rank a GPU
device: cuda
output_root: outputs

# Any of these can be swept: env.NCCL_P2P_LEVEL=NVL,SYS -m
env:
  NCCL_DEBUG: WARN
  # NCCL_P2P_LEVEL: NVL  # go from GPU to GPU directly over NVLink only
