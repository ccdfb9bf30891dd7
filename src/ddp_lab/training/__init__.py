"""The workload's interface and the one training loop, with its strategies, checkpoints, checks, metrics and faults.

It may import `recorder`, `distributed` and `core`. It knows no particular workload and no launcher.
"""
