# @package _global_
# Two nodes of eight GPUs, queued from a login node. Change the names to your cluster's.
defaults:
  - override /launcher: slurm
  - override /backend: nccl

nodes: 2
world_size: 16
device: cuda
output_root: ${oc.env:SCRATCH,.}/outputs  # the nodes and the login node must all see it

slurm:
  partition: gpu
  account: null
  time: 30  # minutes, or 2:00:00
  gpus_per_node: 8
  cpus_per_task: 8
  setup: []  # shell lines, such as [module load cuda]
  options:  # any other option of sbatch
    exclusive: true  # a neighbour on the node would spoil the timings

# Any of these can be swept: env.NCCL_ALGO=Ring,Tree -m
env:
  NCCL_DEBUG: WARN
  # NCCL_SOCKET_IFNAME: ib0
  # NCCL_IB_HCA: mlx5

# What experiment=acceptance demands of this cluster.
expect:
  # busbw_gbps_min: 20
  # tflops_min: 600
