"""Process groups, devices and operations: the backends, what a rank runs on, and Ulysses.

It may import `core`. It knows no workload and no training loop.
"""
