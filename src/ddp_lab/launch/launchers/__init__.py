"""The `launcher` config group: start, poll and stop ranks. A launcher knows no workload."""
