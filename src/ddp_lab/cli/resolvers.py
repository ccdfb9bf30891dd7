"""The lab's interpolations. Most turn counts of micro-batches into counts of optimizer updates."""

from omegaconf import OmegaConf


def updates(micro_batches: object, grad_accum: object) -> int:
    """The whole updates in so many micro-batches, and at least one."""
    return max(1, _count(micro_batches, at_least=1) // _count(grad_accum, at_least=1))


def warmup_updates(total: object, warmup: object, grad_accum: object) -> int:
    """The updates that hold a warm-up micro-batch, or none if no update would follow them."""
    count = -(-_count(warmup, at_least=0) // _count(grad_accum, at_least=1))
    return count if count < updates(total, grad_accum) else 0


def measured_updates(total: object, warmup: object, grad_accum: object) -> int:
    return updates(total, grad_accum) - warmup_updates(total, warmup, grad_accum)


def char(code: int) -> str:
    """For the characters that a config cannot hold as they are."""
    return chr(code)


def register() -> None:
    for resolver in (char, updates, warmup_updates, measured_updates):
        OmegaConf.register_new_resolver(f"ddp_lab.{resolver.__name__}", resolver, replace=True)


def _count(value: object, at_least: int) -> int:
    if not str(value).strip().isdecimal() or int(str(value)) < at_least:
        raise ValueError(
            f"{value!r} is no count. Give grad_accum and the BENCH_ step counts as whole numbers from {at_least}."
        )
    return int(str(value))
