"""What a rank writes down for the diagnosis, and how that gets into a user's script (`inject`).

It runs in users' environments, so it needs only torch. It may import `distributed` and `core`.
"""
