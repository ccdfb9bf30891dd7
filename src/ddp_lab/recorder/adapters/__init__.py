"""One adapter for each framework. Nothing else in the recorder knows which of them a job uses.

An adapter imports nothing of its framework. It is given the framework's modules once the script has imported them,
and it is the one place that knows their private names.
"""

from ddp_lab.recorder.adapters.ddp import Ddp
from ddp_lab.recorder.adapters.deepspeed import DeepSpeed
from ddp_lab.recorder.adapters.dtensor import DTensors
from ddp_lab.recorder.adapters.fsdp import Fsdp
from ddp_lab.recorder.adapters.fsdp1 import Fsdp1
from ddp_lab.recorder.adapters.pipeline import Pipeline

ADAPTERS = (Ddp, Fsdp, Fsdp1, DeepSpeed, DTensors, Pipeline)
