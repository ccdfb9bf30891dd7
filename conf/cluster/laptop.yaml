# @package _global_
# Two CPU ranks on this machine. Copy one of these files to YOUR_FOLDER/cluster/NAME.yaml as a start for your own.
defaults:
  - override /launcher: local
  - override /backend: gloo

world_size: 2
device: cpu
output_root: outputs

env:
  GLOO_SOCKET_IFNAME: lo  # so that a VPN or a lost Wi-Fi cannot stall the job
