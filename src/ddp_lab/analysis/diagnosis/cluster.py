"""What befell the job from outside its ranks: a node that never started or fell silent, or the scheduler."""

from ddp_lab.analysis.diagnosis.wording import singled_out
from ddp_lab.core.phrases import name_some, ranks_phrase
from ddp_lab.core.runs.events import Joining
from ddp_lab.core.runs.evidence import Evidence
from ddp_lab.core.runs.records import Finding

_IDLE_S = 10.0
_JOIN = "Call init_process_group on every rank. On CPUs, Accelerate does so only with Accelerator(cpu=True)."


def never_started(evidence: Evidence) -> Finding | None:
    contact = evidence.contact
    if contact is None or not contact.absent:
        return None
    ranks = singled_out(contact.absent, len(evidence.ranks))
    where = f" on {name_some(contact.absent_hosts)}" if contact.absent_hosts else ""
    return Finding(
        "rendezvous_failure",
        "error",
        f"The process group never formed: {f'{ranks_phrase(ranks)} never' if ranks else 'no rank'} started{where}.",
        "Check that every node is up, runs the same command, and can reach the first one. "
        "If a node is only slow to start, raise timeout_s.",
        ranks,
        contact.absent_hosts,
        cause="never_started",
        evidence=contact.detail,
    )


def no_group(evidence: Evidence) -> Finding | None:
    """Every process has ended well, and none ever called init_process_group."""
    ending, ranks = evidence.ending, evidence.ranks
    if ending and ending.exit_status == 0 and ending.reason == "finished" and not ranks:
        return Finding(
            "rendezvous_failure",
            "error",
            "No rank was recorded, so nothing was checked: no process below the command formed a process group. "
            "If several trained, each did so alone.",
            f"{_JOIN} If the script does that, keep PYTHONPATH and DDP_LAB_WATCH on the way to it: a container, ssh "
            "and `env -i` drop them.",
            cause="no_group",
        )
    if len(ranks) > 1 and all(rank.succeeded and rank.is_recorded and not rank.journal.all(Joining) for rank in ranks):
        message = f"No rank called init_process_group, so each of the {len(ranks)} ran alone."
        return Finding("rendezvous_failure", "error", message, _JOIN, cause="no_group")
    return None


def out_of_reach(evidence: Evidence) -> Finding | None:
    """Their journals end where the contact did, so no rule may blame them for what is missing there."""
    lost = [rank for rank in evidence.ranks if rank.is_out_of_reach]
    if not lost:
        return None
    hosts = sorted({rank.host for rank in lost if rank.host})
    return Finding(
        "transport_stall",
        "error",
        f"Contact was lost with {ranks_phrase(rank.rank for rank in lost)} on {name_some(hosts) or 'another host'}: "
        "the link or the host is down.",
        "Check that host and its network. If it kept a run folder of its own, give both folders to `diagnose`.",
        hosts=hosts,
        step=lost[0].step,
        cause="contact_lost",
    )


def ended_by_scheduler(evidence: Evidence) -> Finding | None:
    if evidence.ending is None or evidence.ending.scheduler is None:
        return None
    # A job that hangs until its time limit needs a remedy other than more time.
    suspicions = [seen.finding for seen in evidence.sightings if seen.finding.message.startswith("Suspected")]
    is_idle = min(rank.idle_s for rank in evidence.ranks) >= _IDLE_S
    steps = [rank.step for rank in evidence.ranks if rank.step is not None]
    return Finding(
        "crash",
        "error",
        evidence.ending.scheduler,
        "If it ran out of time or memory, ask for more. With checkpoint_every, it can resume where it was.",
        step=min(steps, default=None),
        cause="scheduler",
        evidence=[suspicions[-1].message, *suspicions[-1].evidence] if suspicions and is_idle else [],
    )
