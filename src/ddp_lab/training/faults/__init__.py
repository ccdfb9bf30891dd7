"""The `fault` config group: failures to inject. Nothing that judges a run may import this package."""
