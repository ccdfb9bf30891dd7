"""Holds workload=sft's fast options against its plain padded step, on a CPU and on a GPU."""

import itertools

import pytest
import torch

from harness import SPECIMENS

PLAIN = (
    *SPECIMENS,
    "workload=probed_sft",
    "steps=2",
    "warmup_steps=2",
    "verify=false",
    "workload.learning_rate=1e-3",
    "workload.max_seq_length=320",
    "workload.padding=max_length",
    "workload.labelled_logits=false",
    "workload.fused_optimizer=false",
    "workload.prefetch=false",
)
OPTIONS = {
    "packed": ("workload.padding=packed",),
    "labelled_logits": ("workload.labelled_logits=true",),
    "fused_optimizer": ("workload.fused_optimizer=true",),
    "prefetch": ("workload.prefetch=true",),
    "balance_tokens": ("workload.balance_tokens=true",),
    "share_prefix": ("workload.padding=packed", "workload.share_prefix=true"),
}
ALL = (*dict.fromkeys(itertools.chain(*OPTIONS.values())), "gradient_as_bucket_view=true")
# Of each step's loss, and of each parameter's first gradient.
TOLERANCES = {"fp32": (1e-5, 1e-4), "bf16_mixed": (1e-3, 0.03), "fp16_mixed": (1e-3, 0.005)}


def split(world_size):
    """The same global batch of 8."""
    return f"world_size={world_size}", f"workload.batch_size={8 // world_size}"


def gradient_error(run, plain):
    """The largest of any parameter. One that is zero but for rounding, as a key's bias, is held against the rest."""
    found, expected = (torch.load(job.path / "gradients.pt") for job in (run, plain))
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    return max(float((found[name] - g).norm() / g.norm().clamp(min=floor)) for name, g in expected.items())


def assert_same_arithmetic(run, plain):
    loss_limit, gradient_limit = TOLERANCES[run.result["precision"]]
    losses, expected = ([step["loss"] for step in job.steps()] for job in (run, plain))
    assert losses == pytest.approx(expected, rel=loss_limit)
    assert gradient_error(run, plain) <= gradient_limit
    norms, expected = ([step["grad_norm"] for step in job.steps()] for job in (run, plain))
    assert norms == pytest.approx(expected, rel=gradient_limit)
