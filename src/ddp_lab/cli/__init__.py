"""The commands, Hydra and the terminal: the only part that composes configs or orders several jobs.

It may import every other package.
"""
