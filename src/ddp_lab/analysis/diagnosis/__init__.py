"""Pure functions from what a run folder holds to findings. None of them needs torch or a process."""
