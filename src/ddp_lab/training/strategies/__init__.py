"""How the ranks share a model. The loop knows only `base.Strategy`, and never asks which one it has."""
