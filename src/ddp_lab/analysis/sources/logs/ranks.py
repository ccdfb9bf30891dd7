"""Writes down an attempt as the ranks' journals would have.

A log shows little of what a rank did not do. So a rank counts as recorded, and can be found absent, only where the
log proves that it was behind, or where it alone of all ranks did not fail in a collective.
"""

import re
import signal

from ddp_lab.analysis.sources.logs.attempt import Collective, Stop
from ddp_lab.analysis.sources.logs.cutter import Logs
from ddp_lab.analysis.sources.logs.lines import Line
from ddp_lab.analysis.sources.logs.processes import Fate, Processes
from ddp_lab.analysis.sources.logs.tracebacks import Traceback
from ddp_lab.analysis.sources.reading import MOST_RANKS, UNNAMED, Reading
from ddp_lab.core import frames
from ddp_lab.core.phrases import name_some
from ddp_lab.core.runs.events import Crash, Done, Group, Heartbeat, Issue, Joined, Joining, Process, Unreduced
from ddp_lab.core.runs.evidence import RankEvidence
from ddp_lab.core.runs.records import Ending, Exit

# A log's order stands in for time. It counts from after any real time, since it tells of a job's end.
_END = 1e10
_STEP = -1  # not known
_MOST_BEHIND = 8
_TIMEOUT = re.compile(r"timed? ?out", re.IGNORECASE)
_MISSING_ADDRESS = re.compile(r"wait timeout after \d+ms, keys: /(?:\S+/)?default_pg/0//cpu//0/(\d{1,6})$")
_LACKS_THE_ID = re.compile(r"retrieving ncclUniqueId from \[0\].*keys: /(?:\S+/)?default_pg/0//cuda//0$", re.MULTILINE)
_UNREDUCED = re.compile(r"(Parameters|Parameter indices) which did not receive grad for rank \d+: (.+)")
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running collective: CollectiveFingerPrint\(SequenceNumber=(\d{1,18}),? ?OpType=(\w+)"
    r"(?:, TensorShape=\[(\d{1,18}(?:, \d{1,18})*)?\], TensorDtypes=(\w+))?"
)
# NCCL's names of the collectives whose input has one size on all ranks.
_EVEN = {
    "ALLREDUCE": "all_reduce",
    "BROADCAST": "broadcast",
    "REDUCE": "reduce",
    "_ALLGATHER_BASE": "all_gather_into_tensor",
    "_REDUCE_SCATTER_BASE": "reduce_scatter_tensor",
}
_POINT_TO_POINT = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")  # these are counted apart
_BY_THE_SCHEDULER = {
    "TIME LIMIT": "it reached its time limit",
    "PREEMPTION": "it was preempted",
    "NODE FAILURE": "one of its nodes failed",
    "JOB REQUEUE": "it was put back into the queue",
}
# The driver's codes for a fault of the GPU. Others, such as 13, 31 and 43, are mostly a program's.
_BROKEN_GPU = {48, 62, 64, 74, 79, 94, 95, 119, 120, 140}


def readings_of(logs: Logs) -> list[Reading]:
    """One for each attempt, oldest first."""
    readings = []
    for index, attempt in enumerate(logs.attempts):
        name = name_some(list(attempt.files), 2)
        name += f", attempt {logs.dropped + index + 1}" if len(logs.attempts) > 1 else ""
        readings.append(_write_down(Processes(attempt, logs.first_ranks), name))
    if logs.attempts and logs.attempts[-1].went_on and readings[-1].ending:
        readings[-1].notes.append("The job was started again after this failure, and the log shows no later one.")
    return readings


def _write_down(processes: Processes, name: str) -> Reading:
    attempt, fates = processes.attempt, dict(processes.fates)
    reading = Reading(name, world_size=processes.world_size, time=next(iter(attempt.times), None))
    reading.ranks = {rank: _rank(rank, fate, reading) for rank, fate in fates.items()}
    reading.unplaced += [_cited(each) for each in processes.stray_errors if not each.is_of_a_victim]
    victims = [each for each in processes.stray_errors if each.is_of_a_victim]
    reading.unplaced_victims, reading.remarks = list(map(_crash, victims)), [str(each.line) for each in victims[:1]]
    _add_exits(processes, reading)
    if not (_add_fingerprints(fates, reading) or _add_counts(processes, reading) or _add_joinings(processes, reading)):
        _add_the_silent_rank(processes, reading)
    _add_the_kernels_word(processes, reading)
    reading.remarks += [f"{line} CUDA_LAUNCH_BLOCKING=1 shows its line." for line in attempt.asserts.values()][:1]
    reading.ending = _ending(processes, reading)
    if reading.ending is None and attempt.last_words:
        _add_last_words(attempt.last_words, reading)
    elif not any(fate.has_own_error or fate.has_died for fate in fates.values()):
        reading.remarks += map(str, attempt.last_words[:1])
    return reading


def _rank(number: int, fate: Fate, reading: Reading) -> RankEvidence:
    rank = RankEvidence(number, env={"host": fate.host} if fate.host else {})
    rank.journal.whole = False
    collective = next(iter(fate.collectives.values()), None)
    if cited := fate.traceback if fate.traceback and not (fate.is_victim and collective) else collective or fate.death:
        reading.citations[number] = str(cited.line)
    if fate.is_victim:
        _add_wait(rank, _crash(fate.traceback) if fate.traceback and not collective else _watchdog(collective))
    elif fate.traceback and fate.traceback.is_disagreement:
        reading.unplaced.append(_cited(fate.traceback))
    elif fate.traceback:
        _add(rank, crash := _crash(fate.traceback))
        if named := _UNREDUCED.search(crash.error):
            names = named[2].split(", ") if named[1] == "Parameters" else [f"#{index}" for index in named[2].split()]
            if names:
                _add(rank, Unreduced(crash.time, _STEP, names, len(names), crash.where))
    return rank


def _crash(traceback: Traceback) -> Crash:
    text = "\n".join([*traceback.text, traceback.error])
    return Crash(_END + traceback.order, None, traceback.error, text, traceback.where)


def _cited(traceback: Traceback) -> Crash:
    crash = _crash(traceback)
    return crash._replace(traceback=f"{traceback.line}\n{crash.traceback if traceback.stack else ''}")


def _watchdog(collective: Collective | None) -> Crash:
    assert collective is not None
    return Crash(_END + collective.order, None, collective.line.text, "", frames.nearest_line(collective.stack))


def _add(rank: RankEvidence, *records: object) -> None:
    for record in records:
        rank.journal.records.setdefault(type(record), []).append(record)


def _add_process(rank: RankEvidence) -> None:
    rank.journal.records[Process] = [Process(0.0, rank.host or "", 0, True)]


def _add_wait(rank: RankEvidence, crash: Crash) -> None:
    _add_process(rank)
    crash = crash._replace(error=f"DistBackendError: {crash.error}")  # older versions of torch raise RuntimeError
    _add(rank, crash, Issue(_END, UNNAMED, 1, "collective", "", "", "", "", _STEP, crash.where))


def _add_exits(processes: Processes, reading: Reading) -> None:
    fates, attempt = processes.fates, processes.attempt
    victims = [rank for rank in reading.ranks.values() if fates[rank.rank].is_victim]
    # A rank that exits without a word was the first to go only if all others then lost their connection.
    all_lost_one = 0 < len(victims) == processes.world_size - 1 and not any(map(_has_timed_out, victims))
    signalled = [rank for rank, fate in fates.items() if fate.has_died and fate.death and fate.death.code < 0]
    for number, fate in fates.items():
        if (death := fate.death) is None:
            continue
        is_alone = all_lost_one and not reading.unplaced
        is_excused = (
            fate.is_stopped or (fate.is_unexplained and not is_alone) or (fate.traceback and not fate.has_own_error)
        )
        kills = (death.pid, death.who.node, death.who._replace(pod="", task=None, local=None, rank=None))
        kill = next((attempt.memory_kills[key] for key in kills if key in attempt.memory_kills), None)
        is_for_memory = kill is not None and death.code == -signal.SIGKILL and not fate.is_stopped
        time = _END + death.order
        reading.ranks[number].exit = Exit(time, death.code, time if is_excused else None, is_for_memory)
        if is_for_memory and kill != death.line:
            reading.remarks.append(str(kill))
    for stack in attempt.fatal_stacks:
        owner = processes.rank_of(stack[0].origin)
        owner = signalled[0] if owner is None and len(signalled) == len(attempt.fatal_stacks) == 1 else owner
        if owner is not None and owner in signalled:
            reading.ranks[owner].journal.stack = "\n".join(line.text for line in stack)


def _has_timed_out(rank: RankEvidence) -> bool:
    crash = rank.journal.last(Crash)
    return crash is not None and "async exception" not in crash.error and _TIMEOUT.search(crash.error) is not None


def _add_fingerprints(fates: dict[int, Fate], reading: Reading) -> bool:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL each rank says what it called. It gives its rank in that group."""
    calls = {}
    for number, fate in fates.items():
        if fate.traceback and (said := _FINGERPRINT.search(fate.traceback.error)) and int(said[1]) == number:
            op, shape = _EVEN.get(said[3], said[3].lower()), (said[4] or "").replace(", ", "x")
            calls[number] = Issue(_END, "0", 1, op, shape, (said[5] or "").lower(), "", "", _STEP, fate.traceback.where)
    if len(calls) != reading.world_size:
        return False
    for number, issue in calls.items():
        _add_process(reading.ranks[number])
        _add(reading.ranks[number], Group("0", None), issue)
    return True


def _add_counts(processes: Processes, reading: Reading) -> bool:
    """NCCL's sequence numbers in the default group. Returns whether they tell of every rank."""
    fates, counts = processes.fates, processes.attempt.counts
    stuck = {rank: fate.collectives["0"] for rank, fate in fates.items() if "0" in fate.collectives}
    groups = {group for fate in fates.values() for group in fate.collectives}
    # A rank that is behind in this group may be waiting in another, whose members no line names.
    if not stuck or groups - {"0", None} or any(each.op in _POINT_TO_POINT for each in stuck.values()):
        return False
    # One that is stuck where others have gone on may be the cause, or their victim.
    if min(each.seq for each in stuck.values()) <= max((completed for _, _, completed in counts.values()), default=0):
        return False
    known = [rank for rank in counts if rank in reading.ranks and not fates[rank].has_own_error]
    behind = {rank for rank in known if not fates[rank].is_victim and counts[rank][1] <= counts[rank][2]}
    waiting = {rank for rank, fate in fates.items() if fate.is_victim}.union(known) - behind
    # One that is behind may wait, without a word, to create a communicator with any other that is not known to wait.
    if behind and len(waiting) < processes.world_size - 1:
        reading.remarks += [f"rank {rank} is behind, in {counts[rank][0]}" for rank in sorted(behind)[:_MOST_BEHIND]]
        known = [rank for rank in known if rank not in behind]
    for number in known:
        rank, (line, enqueued, completed) = reading.ranks[number], counts[number]
        if number not in stuck and enqueued > completed:  # it waits too, and its own timeout had not come
            reading.citations[number] = str(line)
            if not rank.journal.all(Crash):
                _add_wait(rank, Crash(_END + 1e9, None, line.text, "", None))
        elif number not in stuck:
            reading.citations[number] = str(line)
        _add_process(rank)
        _add(rank, Group("0", None), Joined(0.0), Done(0.0, "0", completed, None))
        rank.journal.heartbeat = Heartbeat(0.0, 0, 0.0, _STEP, "setup", False, {"0": enqueued}, False)
        if each := stuck.get(number):
            op, size = _EVEN.get(each.op, each.op.lower()), each.size if each.op in _EVEN else ""
            issue = Issue(_END - 1, "0", each.seq, op, size, "", "", "", _STEP, frames.nearest_line(each.stack))
            _add(rank, issue)
    return len(known) == processes.world_size


def _add_joinings(processes: Processes, reading: Reading) -> bool:
    """While gloo forms the default group, a rank that gives up names the one whose address it lacks."""
    errors = [*processes.stray_errors, *(fate.traceback for fate in processes.fates.values() if fate.traceback)]
    named = {int(key[1]) for each in errors if (key := _MISSING_ADDRESS.search(each.error))}
    if len(named) != 1 or not all(each.is_of_a_victim for each in errors) or max(named) >= MOST_RANKS:
        return False
    reading.world_size = max(processes.world_size, max(named) + 1)
    for number in set(range(reading.world_size)) - named:
        rank = reading.ranks.setdefault(number, RankEvidence(number))
        _add(rank, Joining(0.0, reading.world_size, "the store", errors[0].where))
    return True


def _add_the_silent_rank(processes: Processes, reading: Reading) -> None:
    """If every rank but one failed in a collective, they waited for that one. Two may only be slow to say so."""
    attempt, fates, ranks = processes.attempt, processes.fates, reading.ranks
    victims = [number for number, rank in ranks.items() if rank.journal.all(Issue)]
    if not victims or len(victims) != processes.world_size - 1 or processes.stray_errors or reading.unplaced:
        return
    if attempt.hides_repeats:  # it may have said what the others did
        return
    (number,) = set(range(processes.world_size)) - set(victims)
    fate = fates.get(number, Fate())
    before, after = (fates.get(number + step, Fate()).files for step in (-1, 1))
    waiting = [ranks[each] for each in victims]
    has_hung = any(map(_has_timed_out, waiting))
    # Its output may as well be in a log that was not given.
    is_listed = fate.death or fate.is_kept_apart or _would_be_reported(processes, number)
    is_named = number == 0 and all(_LACKS_THE_ID.search(each.journal.all(Crash)[0].error) for each in waiting)
    # The whole world is known, and all others lost their connection. No launcher reports how this one ended.
    is_gone = processes.world_size in attempt.sizes and not (attempt.agents or attempt.deaths or attempt.stops)
    is_shown = is_listed or (has_hung and (fate.files or before & after or is_named)) or (is_gone and fate.files)
    if not is_shown or fate.traceback or fate.is_unexplained or fate.collectives:
        return
    if fate.is_stopped and not has_hung:  # they lost one that is gone
        return
    rank = ranks.setdefault(number, RankEvidence(number))
    rank.journal.whole = True
    _add_process(rank)
    _add(rank, Group(UNNAMED, None))
    if fate.death is None and _would_be_reported(processes, number):
        rank.exit = Exit(_END, 0)
    if joining := [each for each in victims if "in init_process_group" in ranks[each].journal.all(Crash)[0].traceback]:
        for victim in (ranks[each] for each in joining):
            _add(victim, Joining(0.0, processes.world_size, "the store", victim.journal.all(Crash)[0].where))
    else:
        _add(rank, Joined(0.0))


def _would_be_reported(processes: Processes, number: int) -> bool:
    """torchrun's summary lists a node's ranks that failed and, in new versions, those that it ended."""
    listed = [fate.death for fate in processes.fates.values() if fate.death and fate.death.who.rank is not None]
    if not processes.attempt.signalled.keys() <= {(death.who.node, death.pid) for death in listed}:
        return False
    return any(0 < (death.who.rank or 0) - number <= (death.who.local or 0) for death in listed)


def _add_the_kernels_word(processes: Processes, reading: Reading) -> None:
    """An Xid names a process at best. Any other may be months old, so it is only quoted."""
    by_pid = {fate.pid: number for number, fate in processes.fates.items() if fate.pid}
    xids = sorted(
        processes.attempt.xids.items(), key=lambda item: (item[0][0] not in _BROKEN_GPU, item[0][1] not in by_pid)
    )
    reading.remarks += [str(line) for _, line in xids[:3]]
    for (code, pid), line in xids:
        crash = Crash(_END, None, f"The GPU failed: {line.text[line.text.index('Xid') :]}", "", None)
        if code in _BROKEN_GPU and pid in by_pid and not processes.fates[by_pid[pid]].has_own_error:
            rank = reading.ranks[by_pid[pid]]
            rank.journal.records = {Crash: [crash]}
            reading.citations[rank.rank] = str(line)
        elif code in _BROKEN_GPU and not processes.fates and not reading.unplaced:
            reading.unplaced.append(crash)


def _add_last_words(lines: list[Line], reading: Reading) -> None:
    """No launcher and no other rank reports the failure, as in a job of one process."""
    is_for_memory = any("kill event" in line.text for line in lines)
    error = "MemoryError (Slurm reports an OOM kill)" if is_for_memory else " ".join(lines[0].text.split())
    reading.unplaced.append(Crash(_END, None, error, "", None))
    reading.remarks += map(str, lines[:3])
    reading.ending = Ending(_END, "failed")


def _ending(processes: Processes, reading: Reading) -> Ending | None:
    attempt, ranks = processes.attempt, reading.ranks.values()
    has_own_cause = bool(reading.unplaced) or any(
        rank.died_at is not None and not rank.journal.all(Issue) for rank in ranks
    )
    has_hung = any(rank.journal.all(Issue) and _has_timed_out(rank) for rank in ranks) or any(
        each.is_of_a_victim and _TIMEOUT.search(each.error) for each in processes.stray_errors
    )
    has_failed = any(rank.crash or rank.exit for rank in ranks) or processes.stray_errors or processes.stray_deaths
    stops = sorted(attempt.stops.values(), key=lambda stop: stop.by != "scheduler")
    stop = stops[0] if stops else None
    if attempt.failed_hosts and not has_own_cause:
        reading.hosts = sorted(attempt.failed_hosts)
        reading.remarks += map(str, attempt.failed_hosts.values())
        return Ending(_END, "failed", scheduler=f"The scheduler ended the job: {', '.join(reading.hosts)} failed.")
    if stop and stop.by == "scheduler":
        reading.remarks.append(str(stop.line))
        if not has_own_cause and (not has_hung or stop.reason == "NODE FAILURE"):
            why = _BY_THE_SCHEDULER.get(stop.reason, "it was cancelled")
            return Ending(_END, "failed", scheduler=f"The scheduler ended the job: {why}.")
    if not has_own_cause and not has_hung and (kills := [*attempt.memory_kills.values()]) and has_failed:
        reading.remarks.append(str(kills[0]))
    if has_failed or has_own_cause or stop or processes.launcher_errors:
        return Ending(_END, "hung" if has_hung else "failed", launcher_error=_launchers_word(processes, stop))
    return None


def _launchers_word(processes: Processes, stop: Stop | None) -> str | None:
    """For when the ranks' own lines explain nothing."""
    own = (each for each in processes.launcher_errors if not each.error.startswith(("ChildFailed", "SignalExc")))
    deaths = [*(fate.death for fate in processes.fates.values() if fate.has_died), *processes.stray_deaths]
    first = min(filter(None, deaths), key=lambda death: death.order, default=None)
    said = first or next(own, None) or stop or next(iter(processes.launcher_errors), None)
    return str(said.line) if said else None
