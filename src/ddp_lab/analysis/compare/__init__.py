"""Runs side by side: their groups, the verdicts with their intervals, and the gate."""
