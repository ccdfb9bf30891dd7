"""One adapter for each framework. Nothing else in the recorder knows which of them a job uses."""

from ddp_lab.recorder.adapters.ddp import Ddp

ADAPTERS = (Ddp,)
