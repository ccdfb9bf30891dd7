"""environment_mismatch: the ranks' communication settings or versions differ, which is a common cause of hangs."""

import re
from collections.abc import Mapping

from ddp_lab.analysis.diagnosis.wording import fold, minority
from ddp_lab.core.network import HOSTS_OWN_SETTING, SETTING_PREFIXES
from ddp_lab.core.phrases import name_some, ranks_phrase
from ddp_lab.core.runs.evidence import Evidence
from ddp_lab.core.runs.records import Finding

_ByRank = Mapping[int, str]
# These choose what a rank logs. No peer depends on them, except on TORCH_DISTRIBUTED_DEBUG, which adds collectives.
_LOGGING = re.compile(r"_(LOG|TRACE|DUMP|PROFILER?|TIMING|WARN(ING)?)(_|$)|^NCCL_DEBUG")
_UNSET = "unset"


def environment_mismatch(evidence: Evidence) -> list[Finding]:
    """Warnings, since many such jobs are healthy. One that hangs has an error too, and this may be its reason."""
    findings = [
        _finding(
            _settings(evidence),
            "settings",
            "Communication settings",
            "Give all ranks the same values: ranks that choose different algorithms or transports can hang.",
        ),
        _finding(
            _versions(evidence),
            "versions",
            "Versions",
            "Run all ranks from one environment or image, with one driver: mixed versions can hang or compute apart.",
        ),
    ]
    return [finding for finding in findings if finding]


def _section(evidence: Evidence, name: str) -> dict[int, dict[str, object]]:
    return {rank.rank: part for rank in evidence.ranks if isinstance(part := rank.env.get(name), dict)}


def _settings(evidence: Evidence) -> dict[str, _ByRank]:
    variables = _section(evidence, "variables")
    names = {name for own in variables.values() for name in own}
    return {
        name: {rank: str(own.get(name) or _UNSET) for rank, own in variables.items()}
        for name in sorted(names)
        if name.startswith(SETTING_PREFIXES) and not (HOSTS_OWN_SETTING.search(name) or _LOGGING.search(name))
    }


def _versions(evidence: Evidence) -> dict[str, _ByRank]:
    """A rank lists only the libraries that it has imported, so a missing one is no difference."""
    versions = _section(evidence, "versions")
    names = {name for own in versions.values() for name in own}
    return {name: {rank: str(own[name]) for rank, own in versions.items() if own.get(name)} for name in sorted(names)}


def _finding(values: Mapping[str, _ByRank], cause: str, subject: str, advice: str) -> Finding | None:
    folded = {
        name: {rank: value.lower() for rank, value in own.items()} for name, own in values.items()
    }  # as NCCL does
    names = [name for name, own in folded.items() if len(set(own.values())) > 1]
    if not names:
        return None
    minorities = [minority(folded[name]) for name in names]
    odd = sorted(set().union(*minorities)) if all(minorities) else []
    return Finding(
        "environment_mismatch",
        "warning",
        f"{subject} differ {f'on {ranks_phrase(odd)}' if odd else 'between the ranks'}: {name_some(names)}.",
        advice,
        odd,
        cause=cause,
        evidence=[line for name in names for line in fold({r: f"{name} is {v}" for r, v in values[name].items()})],
    )
