# Later entries win, and the command line wins over all. `python -m ddp_lab --help` explains every key.
defaults:
  - settings  # the top-level keys and their defaults, from ddp_lab.core.job.Settings
  - _self_
  - workload: reducer
  - strategy: ddp
  - backend: auto
  - launcher: local
  - precision: fp32
  - fault: none
  - cluster: null
  - experiment: null

hydra:
  run:
    dir: ${output_root}/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: ${output_root}/${now:%Y-%m-%d_%H-%M-%S}
    subdir: ${hydra.job.num}
