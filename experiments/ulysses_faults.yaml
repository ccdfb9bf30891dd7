# @package _global_
# Fails each stage of the Ulysses fast path on one rank of two, and of four. Run it with -m.
defaults:
  - override /workload: ulysses
  - override /precision: bf16
  - override /fault: fast_path

fault:
  rank: ${oc.select:fault.rank_table.${fault.stage}.of_${world_size},1}
  rank_table:
    capability: {of_2: 0, of_4: 3}
    configuration: {of_2: 1, of_4: 0}
    allocation: {of_2: 1, of_4: 3}
    post_registration: {of_2: 0, of_4: 3}
    post_dev_comm: {of_2: 1, of_4: 0}
    teardown: {of_2: 0, of_4: 3}
    capacity: {of_2: 0, of_4: 3}
    capture: {of_2: 0, of_4: 3}
    layout: {of_2: 1, of_4: 0}
    lifecycle: {of_2: 0, of_4: 3}

hydra:
  sweeper:
    params:
      fault.stage: >-
        capability,configuration,allocation,post_registration,post_dev_comm,teardown,capacity,capture,layout,lifecycle
      world_size: 2,4
