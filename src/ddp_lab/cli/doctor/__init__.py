"""`ddp-lab doctor`: what works on this machine, learnt by running a tiny job with each option."""
