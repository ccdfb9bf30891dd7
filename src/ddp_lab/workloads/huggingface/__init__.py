"""What the workloads on transformers' models share. It is no workload itself."""
