"""Starting, following and stopping ranks: the launchers, the supervisor, and the agent that stays with each rank.

It may import every package but `cli`, and uses no Hydra.
"""
