"""What the ranks run: the built-in workloads, and the readers of their data.

It may import `training` and the layers below it, but no backend or fault. The parent imports a workload's class to
check its config, and must answer in a second. So the built-in classes import torch and their own heavy modules inside
the methods that ranks call.
"""
