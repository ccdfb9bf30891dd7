"""The `expect.` block: what a cluster's overlay says that its hardware achieves."""

from dataclasses import dataclass
from typing import Literal

from ddp_lab.core.schema import setting


@dataclass(frozen=True)
class Expectations:
    busbw_gbps_min: float | None = setting(
        None, "The least GB/s of any pair of ranks, in each direction.", above=0, at_most=10**9
    )
    tflops_min: float | None = setting(
        None, "The least TFLOP/s of any device's matrix products.", above=0, at_most=10**9
    )
    tflops_dtype: Literal["float32", "bfloat16", "float16"] | None = setting(
        None, "The dtype of those products; null for 16 bits on a GPU and float32 on a CPU."
    )
    transport: str | None = setting(None, "What NCCL must choose, such as IB, IB/GDRDMA, Socket or P2P.")
    busbw_of_median_min: float = setting(0.6, "A link below this share of the median is slow.", at_least=0, at_most=1)
    tflops_of_median_min: float = setting(0.8, "The same for a device.", at_least=0, at_most=1)
