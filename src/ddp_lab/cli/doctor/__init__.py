"""`ddp-lab doctor`: what works on this machine, learnt by running a tiny job with each option."""

from ddp_lab.cli.doctor.command import main

__all__ = ["main"]
