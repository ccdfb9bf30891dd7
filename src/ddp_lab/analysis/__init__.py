"""Pure functions of what a run left behind: its diagnosis, its result, comparisons, tuning and the report.

It loads no torch, starts no rank, and knows no injected fault. It may import the layers below `workloads`.
"""
