from ddp_lab.runs.evidence import Evidence
from ddp_lab.runs.records import Finding


def diagnose(evidence: Evidence) -> list[Finding]:
    dead = [rank for rank in evidence.ranks if rank.crash or (rank.exit and rank.exit.code and not rank.exit.stopped)]
    if not dead:
        return []
    first = min(dead, key=lambda rank: (rank.crash or rank.exit).time)  # type: ignore[union-attr]
    cause = first.crash.error if first.crash else f"exit status {first.exit and first.exit.code}"
    lines = first.crash.traceback.splitlines() if first.crash else []
    return [Finding("crash", "error", f"Rank {first.rank} died: {cause}", ranks=[first.rank], evidence=lines)]
