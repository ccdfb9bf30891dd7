"""Ulysses and the group's agreement. They need torch, and nothing of the lab."""
