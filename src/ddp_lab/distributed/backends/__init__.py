"""The `backend` config group: each option picks a rank's device and makes the process group."""
