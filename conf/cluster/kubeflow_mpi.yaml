# @package _global_
# Two pods of four GPUs under Kubeflow Trainer's MPI runtime. The lab writes the TrainJob, and you submit it.
defaults:
  - override /launcher: kubeflow
  - override /backend: mpi  # nccl works under this runtime too

nodes: 2
world_size: 8
device: cuda
output_root: outputs  # for the manifests; the results land on the volume

kubeflow:
  runtime: mpi
  runtime_name: deepspeed-distributed  # a runtime with an Open MPI policy, whose image has ddp_lab and mpi4py
  namespace: null
  volume_claim: ddp-lab-results  # it must be ReadWriteMany
  mount_path: /results
  resources:
    nvidia.com/gpu: 4
    memory: 64Gi

# Any of these can be swept: env.OMPI_MCA_pml=ob1,ucx -m
env:
  OMPI_MCA_btl_tcp_if_include: eth0
  NCCL_SOCKET_IFNAME: eth0
