"""What the ranks run. A workload knows no launcher, backend or fault.

The parent imports a workload's class to check its config, and must answer in a second. So the
built-in classes import torch and their own heavy modules inside the methods that ranks call.
"""
