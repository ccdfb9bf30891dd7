"""What every contender trains on, and what it reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    model: str
    batch_size: int
    precision: str
    device: str
    world_size: int
    steps: int
    warmup_steps: int  # a GPU loads a kernel when a size first needs it, and packed batches have many sizes
    dataset: str = ""
    tokenizer: str = ""
    max_length: int = 512
    learning_rate: float = 2e-5

    def __str__(self) -> str:
        ranks = f"{self.world_size} x {self.device}"
        return f"{self.model}, batch {self.batch_size}, {self.precision}, {ranks}, {self.steps} timed steps"


@dataclass(frozen=True)
class Timing:
    """By the wall clock, from the end of the warm-up to the end of the last step."""

    seconds: float
    tokens: int  # real ones, on all ranks; they show that all contenders had the same rows
    peak_bytes: float | None
    remark: str = ""
