"""Whether gradients or weights agree with a reference's, and the sentence that says so."""

import math
from collections.abc import Mapping

from ddp_lab.core.phrases import counted, name_some

LEAST_LIMIT = 1e-4  # no relative error below this counts as a difference
_NEGLIGIBLE = 0.01  # of a typical element


def floored_scales(scales: Mapping[str, float], sizes: Mapping[str, int]) -> dict[str, float]:
    """The norm to judge each parameter's error by.

    A gradient that is zero but for rounding, as of a bias before a softmax, is judged against the other parameters'.
    """
    typical = math.sqrt(sum(scale**2 for scale in scales.values()) / max(1, sum(sizes[name] for name in scales)))
    return {name: max(scale, _NEGLIGIBLE * typical * math.sqrt(sizes[name]), 1e-30) for name, scale in scales.items()}


def relative_errors(
    differences: Mapping[str, float], scales: Mapping[str, float], sizes: Mapping[str, int]
) -> dict[str, float]:
    """From each parameter's norm of the difference, norm of the reference's value, and number of elements."""
    floored = floored_scales(scales, sizes)
    return {
        name: max(0.0, difference) / floored[name] if math.isfinite(difference) else math.inf
        for name, difference in differences.items()
    }


def differing(errors: Mapping[str, float], limits: Mapping[str, float]) -> list[str]:
    """The parameters beyond their limits, the worst first."""
    return sorted((name for name in errors if errors[name] > limits[name]), key=lambda name: -errors[name])


def describe(update: int, what: str, errors: Mapping[str, float], limits: Mapping[str, float], reference: str) -> str:
    """`what` is a plural such as "gradients", and `reference` a possessive such as "one rank's"."""
    names = differing(errors, limits)
    worst = names[0] if names else max(errors, key=lambda name: errors[name] / limits[name])
    if len(errors) > 1 and len(names) in (0, len(errors)):
        subject = f"all {len(errors)} parameters"
    elif len(names) <= 2:
        subject = name_some(names or [worst])
    else:
        subject = f"{len(names)} of {counted(len(errors), 'parameter')}"
    verb = f"differ from {reference} by up to" if names else f"agree with {reference} to"
    return (
        f"At update {update}, the {what} of {subject} {verb} {percent(errors[worst])} "
        f"(rounding explains {percent(limits[worst])})."
    )


def percent(share: float) -> str:
    """Two significant digits, without an exponent in the usual range."""
    return f"{float(f'{100 * share:.2g}'):g}%" if share == 0 or share >= 1e-6 else "less than 0.0001%"
