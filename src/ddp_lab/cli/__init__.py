"""The commands: the only part that composes configs or orders several jobs."""
