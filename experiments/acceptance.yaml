# @package _global_
# The verdict on a new cluster: each device and each link, against the fleet's median and the floors that the
# cluster's overlay sets under `expect.`. It ends with the hosts to exclude.
defaults:
  - override /workload: collectives

workload:
  mode: acceptance
  step_factor: 16
