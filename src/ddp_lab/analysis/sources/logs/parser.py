"""Knows what torch, launchers, Slurm and the kernel print, and notes it in the attempt that is being read."""

import calendar
import itertools
import re
import signal
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ddp_lab.analysis.sources.logs.attempt import Collective, Stop
from ddp_lab.analysis.sources.logs.cutter import MOST_KEPT, ONLY_KILLED, Cutter, Logs
from ddp_lab.analysis.sources.logs.lines import Line, Origin, Scanner
from ddp_lab.analysis.sources.logs.tracebacks import RAY_ERROR, Traceback, Tracebacks
from ddp_lab.analysis.sources.reading import MOST_RANKS

_PROGRESS = re.compile(r"(?i)(?<![a-z])(?:loss|step|epoch|iter(?:ation)?)['\"]?[ :=\[]{1,4}\d|\d ?(?:it/s|s/it)\b")
_OF_A_JOB = re.compile(r"^\[Gloo\] Rank |NCCL (?:INFO|WARN|version)|-packages/torch/|^\[?[IWEF]\d{3,4} \d\d:\d\d:")
_OF_TRAINING = re.compile(
    r"(?i)(?<![a-z])(?:loss['\"]?[ :='\"]{1,4}\d+\.\d|rank[ :=]{1,2}0\b|world.size[ :=]{1,4}\d)|\d ?(?:it/s|s/it)\b"
)
_OF_THE_SHELL = r"Killed|Aborted|Segmentation fault|Bus error|Illegal instr|Floating point"
_STAMP = re.compile(r"\[?[WEF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)")
_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID (\w{1,64})|(0)\b)[^\]]{0,100}?Rank (\d{1,6})\]")
_SIGNALS = {signal.strsignal(number): number for number in signal.Signals} | {"Out Of Memory": signal.SIGKILL}
_OF_RAY = ("WorkerGroupError", "TrainingFailedError")  # these only wrap a worker's error
_Handler = Callable[["Parser", Line, re.Match[str]], None]
_HANDLERS: list[tuple[str, re.Pattern[str], _Handler]] = []


def _on(word: str, pattern: str) -> Callable[[_Handler], _Handler]:
    """The method reads the lines that match. `word` is in all of them, and much quicker to look for."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.append((word, re.compile(pattern), handler))
        return handler

    return register


class Parser(Cutter):
    """Reads one file."""

    def __init__(self, logs: Logs, file: str, attempt: int | None = None) -> None:
        super().__init__(logs, file, attempt)
        self._tracebacks = Tracebacks()
        self._pending: dict[tuple[str, Origin], Any] = {}  # the start of what takes several lines to say
        self._signs = self._tasks = 0

    def read(self, scanner: Scanner, blocks: Iterable[bytes]) -> bool:
        """Whether they are a job's output."""
        for line in scanner.scan(blocks):
            self._read(line)
            self._piece.hides_repeats |= scanner.has_ray_prefix
        if self._signs < 3:
            return False
        self._finish(scanner.length)
        return True

    def _read(self, line: Line) -> None:
        origin, text = line.origin, line.text
        self._turn_to(line)
        if traceback := self._tracebacks.read(line):
            self._traceback(traceback)
        for word, pattern, handler in _HANDLERS:
            if word in text and (match := pattern.search(text)):
                self._signs += 3
                handler(self, line, match)
                if not self._piece.times and self._piece.has_failed and (stamp := _STAMP.match(text)):
                    month, *rest = map(int, stamp.groups())
                    self._piece.times.append(calendar.timegm((2000, min(max(month, 1), 12), *rest)))
                return
        if _PROGRESS.search(text) and not text.startswith(("  ", "\t")):
            self._signs += 1
            self._progress(lines=1)
        is_marked = origin.pod or (origin.local, origin.rank) != (None, None)
        if self._signs < 3 and (is_marked or _OF_A_JOB.search(text) or _OF_TRAINING.search(text)):
            self._signs += 3

    @_on(": line ", rf": line \d+: +\d+ (?:{_OF_THE_SHELL}).{{0,200}}\b(?:python[\d.]*|torchrun|accelerate|deepspeed) ")
    @_on("Killed", ONLY_KILLED.pattern)
    @_on("Segmentation", ONLY_KILLED.pattern)
    @_on("BAD TERMINATION", r"^= +BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES")  # MPICH
    @_on("watchdog got stuck", r"ProcessGroupNCCL's watchdog got stuck for \d+ ?seconds")
    @_on("with return code", r"exits with return code = -?[1-9]")  # DeepSpeed's launcher
    def _last_word(self, line: Line, _: re.Match[str]) -> None:
        self._piece.last_words = [*self._piece.last_words[:MOST_KEPT], line]

    # Python

    def _traceback(self, traceback: Traceback) -> None:
        self._signs += 3
        origin, traceback.order = traceback.line.origin, next(self._logs.order)
        if self._output.has_agent_ended and not traceback.is_of_a_launcher:
            self._cut()
        if traceback.error.startswith(_OF_RAY):
            return
        if traceback.is_chained:
            kept = self._piece.tracebacks
            outer = next((each for each in reversed(kept[-MOST_KEPT:]) if each.line.origin == origin), None)
            if outer and outer.is_of_a_victim:  # whatever it raised then, it was a victim first
                return
            self._piece.tracebacks = [each for each in kept if each is not outer] if outer else kept
        elif origin.rank is not None:
            self._mark(("crash", self._file, origin.rank), traceback.order)
            self._mark(("crash", origin.rank), traceback.error[:100])
        elif len(self._piece.tracebacks) > MOST_RANKS // 8:
            del self._piece.tracebacks[0]
        self._piece.tracebacks.append(traceback)
        for task in traceback.tasks[1:]:
            line = traceback.line._replace(origin=origin._replace(task=task))
            self._piece.tracebacks.append(replace(traceback, line=line))

    @_on("Fatal Python error", r"^Fatal Python error: ")
    def _fatal_error(self, line: Line, match: re.Match[str]) -> None:
        self._pending["stack", line.origin] = stack = [line]
        self._piece.fatal_stacks = [*self._piece.fatal_stacks[-MOST_KEPT:], stack]
        self._last_word(line, match)

    @_on("(most recent call first):", r"^(?:Current thread|Thread) 0x")
    @_on('File "', r'^ *File "[^"]*", line \d{1,9} in ')
    def _fatal_frame(self, line: Line, _: re.Match[str]) -> None:
        if (stack := self._pending.get(("stack", line.origin))) and len(stack) < 1000:
            stack.append(line)

    @_on("what():", r"(?:^ ?|  )what\(\): +(.+)")
    @_on("op.preamble", r"^(\[enforce fail at .*)")  # where another rank's line came between
    def _uncaught(self, line: Line, match: re.Match[str]) -> None:
        if "watchdog thread terminated" not in line.text:  # that one has been logged, with its rank
            self._abort(line._replace(text=match[1]))

    @_on(
        "terminated with",
        r"ProcessExitedException: process (\d{1,4}) terminated with (?:signal (\w+)|exit code (\d{1,3}))",
    )
    def _spawned_exit(self, line: Line, match: re.Match[str]) -> None:
        code = int(match[3]) if match[3] else -signal.Signals.__members__.get(match[2], signal.SIGKILL)
        self._die(line, line.origin._replace(local=int(match[1])), code)

    @_on("-- Process ", r"^-- Process (\d{1,4}) terminated with the following error")
    def _spawned_error(self, line: Line, match: re.Match[str]) -> None:
        self._die(line, line.origin._replace(local=int(match[1])), 1)

    # NCCL and CUDA

    @_on("thread terminated", r"watchdog thread terminated with exception: (CUDA error: .*)")
    def _gpu_error(self, line: Line, match: re.Match[str]) -> None:
        self._abort(line._replace(text=match[1]))

    @_on("WorkNCCL(", r"\[Rank (\d{1,6})\] (?:Watchdog caught collective operation timeout:|Collective) WorkNCCL\("
         r"SeqNum=(\d{1,18}), OpType=(\w{1,40})(?:, NumelIn=(\d{1,18}))?")  # fmt: skip
    def _watchdog(self, line: Line, match: re.Match[str]) -> None:
        rank = int(match[1]) if line.origin.rank is None else line.origin.rank
        if "terminated with" in line.text or "Error: " in line.text[: match.start()]:  # said before
            return
        line = line._replace(origin=line.origin._replace(rank=rank), text=line.text[match.start() :])
        work = Collective(line, next(self._logs.order), None, int(match[2]), match[3], match[4] or "", [])
        self._pending["work", line.origin] = work
        self._piece.collectives.setdefault((rank, None), work)

    @_on("Aborting process", r"Aborting process due to (?:timeout|error) on rank (\d{1,6})")
    def _new_watchdog(self, line: Line, match: re.Match[str]) -> None:
        """The NCCL backend that torch 2.15 made the default does not name the collective."""
        rank = int(match[1]) if line.origin.rank is None else line.origin.rank
        work = Collective(line._replace(text=f"NCCL: {match[0]}"), next(self._logs.order), None, 0, "", "", [])
        self._piece.collectives.setdefault((rank, None), work)

    @_on("ast completed", r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,18}), last completed (?:NCCL )?work: (-?\d{1,18})")
    def _counts(self, line: Line, match: re.Match[str]) -> None:
        if not (group := _GROUP.search(line.text)):
            return
        name, rank = group[1] or group[2], int(group[3]) if line.origin.rank is None else line.origin.rank
        work = self._pending.get(("work", line.origin._replace(rank=rank)))
        if work and "dump signal" not in line.text:  # this line follows the last, and names its group
            self._piece.collectives.setdefault((rank, name), work._replace(group=name))
        if name == "0":
            self._piece.counts[rank] = line._replace(text=match[0]), int(match[1]), int(match[2])

    @_on(" from ", r"^#\d{1,3} \S+ from (.{1,1000}):(\d{1,9})$")
    def _watchdog_frame(self, line: Line, match: re.Match[str]) -> None:
        if (work := self._pending.get(("frames", line.origin.node))) and len(work.stack) < 100:
            work.stack.append((match[1], int(match[2])))

    @_on("Stack trace of the failed", r"Stack trace of the failed collective")
    def _watchdog_stack(self, line: Line, _: re.Match[str]) -> None:
        self._pending["frames", line.origin.node] = self._pending.get(("work", line.origin))

    @_on(" nranks ", r"^(\S{1,253}):(\d{1,9}):\d+ \[\d+\] NCCL INFO .{0,80}\brank (\d{1,6}) nranks (\d{1,6}) ")
    def _communicator(self, _: Line, match: re.Match[str]) -> None:
        self._piece.sizes.add(int(match[4]))
        if len(self._piece.places) < MOST_RANKS:
            self._piece.places[int(match[4]), int(match[3])] = match[1], int(match[2])

    @_on("clients joined", r"\d/(\d{1,6}) clients joined")
    def _clients(self, _: Line, match: re.Match[str]) -> None:
        self._piece.sizes.add(int(match[1]))

    @_on("[Gloo] Rank", r"Expected number of connected peer ranks is : (\d{1,6})\b")
    def _peers(self, _: Line, match: re.Match[str]) -> None:
        self._piece.sizes.add(int(match[1]) + 1)

    @_on("Assertion `", r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion `")
    def _device_assert(self, line: Line, _: re.Match[str]) -> None:
        self._piece.asserts.setdefault(line.origin, line)

    # torchrun

    @_on("OMP_NUM_THREADS", r"Setting OMP_NUM_THREADS environment variable for each process")
    def _agent_start(self, line: Line, _: re.Match[str]) -> None:
        if self._output.ending:
            self._piece.went_on = True
            self._cut(is_final=True)
        self._piece.agents.add(line.origin.node)

    @_on(" process ", r"Sending process (\d{1,9}) closing signal|Unable to shutdown process (\d{1,9}) via")
    def _agent_signal(self, line: Line, match: re.Match[str]) -> None:
        if self._output.has_agent_ended:
            self._cut()
        self._piece.agents.add(line.origin.node)
        self._piece.signalled[line.origin.node, int(match[1] or match[2])] = bool(match[2])

    @_on(
        "failed (exitcode",
        r"(?:(\d{1,9}) \S{1,500}\] )?failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})",
    )
    def _agent_failure(self, line: Line, match: re.Match[str]) -> None:
        self._mark(("agent", line.origin.node, match[1]), match[4])
        self._piece.agents.add(line.origin.node)
        line = line._replace(text=line.text[line.text.index("failed (exitcode") :])
        self._die(line, line.origin._replace(local=int(match[3])), int(match[2]), int(match[4]))
        self._output.has_agent_ended = True

    @_on("Failures:", r"^Failures:$")
    @_on("Root Cause", r"^Root Cause \(first observed failure\):")
    def _summary_section(self, line: Line, _: re.Match[str]) -> None:
        self._pending["is_first", line.origin.node] = line.text.startswith("Root")

    @_on("host ", r"^ +host +: (\S{1,253})$")
    def _summary_host(self, line: Line, match: re.Match[str]) -> None:
        self._pending["host", line.origin.node] = match[1]

    @_on("(local_rank: ", r"^ +rank +: (\d{1,6}) \(local_rank: (\d{1,4})\)")
    def _summary_rank(self, line: Line, match: re.Match[str]) -> None:
        self._pending["who", line.origin.node] = line.origin._replace(rank=int(match[1]), local=int(match[2]))

    @_on("exitcode ", r"^ +exitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
    def _summary_exit(self, line: Line, match: re.Match[str]) -> None:
        node = line.origin.node
        if who := self._pending.pop(("who", node), None):
            self._piece.marks["pid", who.rank] = match[2]
            self._piece.agents.add(node)
            self._note_speaker(who)
            host, is_first = self._pending.get(("host", node)), self._pending.get(("is_first", node), False)
            self._die(line, who, int(match[1]), int(match[2]), host=host, is_first=is_first)

    @_on("death signal", r"Received (\S{1,20}) death signal")
    def _agent_stop(self, line: Line, match: re.Match[str]) -> None:
        stop = Stop(line._replace(text=match[0]), next(self._logs.order), "signal", match[1])
        self._piece.agents.add(line.origin.node)
        self._piece.stops.setdefault(line.origin.node, stop)
        self._end("failed")

    # DeepSpeed's launcher, Lightning and Ray Train

    @_on("num_local_procs", r"\] nnodes=1, num_local_procs=(\d\d?), node_rank=0")
    def _only_node(self, line: Line, match: re.Match[str]) -> None:
        self._piece.sizes.add(int(match[1]))
        for rank in range(int(match[1])):
            self._note_speaker(line.origin._replace(rank=rank))

    @_on("GLOBAL_RANK", r"Initializing distributed: GLOBAL_RANK: (\d{1,6}), MEMBER: \d+/(\d{1,6})")
    def _member(self, line: Line, match: re.Match[str]) -> None:
        rank, node = int(match[1]), line.origin.node
        self._piece.sizes.add(int(match[2]))
        self._note_speaker(line.origin._replace(rank=rank))
        self._pending["first", node] = min(rank, self._pending.get(("first", node), rank))

    @_on("Child process", r"\[rank: (\d{1,4})\] Child process with PID (\d{1,9}) terminated with code (-?\d{1,3})\.")
    def _child_exit(self, line: Line, match: re.Match[str]) -> None:
        """It gives the local rank, and then kills all others."""
        node, local = line.origin.node, int(match[1])
        if (first := self._pending.get(("first", node))) is not None:
            self._note_speaker(node._replace(local=local, rank=first + local))
        self._die(line, node._replace(local=local), int(match[3]), int(match[2]))
        self._piece.stops.setdefault(node, Stop(line, next(self._logs.order), "signal"))

    @_on("world_rank=", r"^- \((?:node_id=\w+, )?ip=([^\s,]{1,253}), pid=\d+\) world_rank=(\d{1,6}),")
    def _worker(self, line: Line, match: re.Match[str]) -> None:
        self._piece.sizes.add(int(match[2]) + 1)
        self._pending["host", line.origin._replace(task=int(match[2]))] = match[1]

    @_on("Error Snippet", RAY_ERROR.pattern)
    def _worker_error(self, line: Line, match: re.Match[str]) -> None:
        for task in map(int, match[1].split(",")):
            who = line.origin._replace(task=task)
            self._die(line, who, 1, host=self._pending.get(("host", who)))

    # Slurm

    @_on("CANCELLED AT", r"\*\*\* (JOB|STEP) (\S{1,40}) (?:ON \S+ )?CANCELLED AT \S+ (?:DUE TO ([A-Z ]{0,40}[A-Z]))?")
    def _cancelled(self, line: Line, match: re.Match[str]) -> None:
        everyone = Origin(line.origin.output, line.origin.pod)
        is_job = match[1] == "JOB" or match[3] not in (None, "TASK FAILURE")  # that one is srun --kill-on-bad-exit
        stop = Stop(line, next(self._logs.order), "scheduler" if is_job else "srun", match[3] or "")
        before = self._piece.stops.setdefault(everyone, stop)
        if is_job and not before.reason:
            self._piece.stops[everyone] = stop._replace(order=before.order)
        self._end("over" if is_job else "failed")

    @_on(
        "srun: ",
        r"srun: (?:.{0,60}Terminating (?:StepId|job step)|Job step aborted|First task exited|forcing job term)",
    )
    def _srun_stop(self, line: Line, _: re.Match[str]) -> None:
        self._piece.stops.setdefault(line.origin.node, Stop(line, next(self._logs.order), "srun"))

    @_on(
        "srun: error: ",
        r"srun: error: (\S{1,200}): tasks? ([\d,-]{1,2000}): (?:Exited with exit code (\d{1,3})|([A-Z][\w ]+\w))",
    )
    def _task_exit(self, line: Line, match: re.Match[str]) -> None:
        if not match[3] and match[4] not in _SIGNALS:
            return
        tasks = _numbers(match[2], most=512 if self._tasks < MOST_RANKS else 1)  # a line is one node's
        self._tasks += len(tasks)
        for task in tasks:
            who = line.origin._replace(task=task)
            self._mark(("task", who), line.number)
            code = int(match[3]) if match[3] else -_SIGNALS[match[4]]
            self._die(line, who, code, host=match[1], is_first=False)
            if match[4] == "Out Of Memory":
                self._piece.memory_kills[who] = line

    @_on("Node failure on", r"srun: error: Node failure on (\S{1,200})")
    def _node_failure(self, line: Line, match: re.Match[str]) -> None:
        self._piece.failed_hosts.setdefault(match[1], line)

    @_on("kill event", r"Detected \d+ oom[-_]kill event")
    def _cgroup_kill(self, line: Line, match: re.Match[str]) -> None:
        self._piece.memory_kills.setdefault(Origin(line.origin.output), line)
        self._last_word(line, match)

    # mpirun

    @_on(
        "noticed that",
        r"noticed that process rank (\d{1,6}) with PID \d+ on node (\S{1,253}) exited on(?: signal (\d\d?))?",
    )
    def _mpi_signal(self, line: Line, match: re.Match[str]) -> None:
        self._pending["signalled", line.origin] = line, int(match[1]), match[2]
        if match[3]:
            self._mpi_signal_number(line, match)

    @_on("signal ", r"^signal (\d\d?) \(")  # Open MPI 5 breaks the line there
    def _mpi_signal_number(self, line: Line, match: re.Match[str]) -> None:
        if said := self._pending.pop(("signalled", line.origin), None):
            self._die(said[0], line.origin._replace(task=said[1]), -int(match.groups()[-1]), host=said[2])
            self._end("over")

    @_on("Process name: ", r"^ +Process name: \[\S{1,200},(\d{1,6})\](?: Exit code: +(\d{1,3}))?")
    def _mpi_name(self, line: Line, match: re.Match[str]) -> None:
        self._pending["exited", line.origin] = int(match[1])
        if match[2]:
            self._mpi_exit(line, match)

    @_on("Exit code: ", r"^ +Exit code: +(\d{1,3})$")
    def _mpi_exit(self, line: Line, match: re.Match[str]) -> None:
        if (task := self._pending.pop(("exited", line.origin), None)) is not None:
            self._die(line, line.origin._replace(task=task), int(match.groups()[-1]))
            self._end("over")

    # The kernel's log

    @_on("NVRM: Xid", r"NVRM: Xid \([^)]{1,40}\): (\d{1,3}),(?: pid='?(\d{1,9}))?")
    def _xid(self, line: Line, match: re.Match[str]) -> None:
        if len(self._piece.xids) < 1000:
            self._piece.xids.setdefault((int(match[1]), int(match[2]) if match[2] else None), line)

    @_on("Killed process", r"[Oo]ut of memory: Killed process (\d{1,9}) ")
    def _kernel_kill(self, line: Line, match: re.Match[str]) -> None:
        self._piece.memory_kills[int(match[1])] = line


def _numbers(ranges: str, most: int) -> list[int]:
    """Of `0-2,5`."""
    spans = (
        range(int(first), int(last or first) + 1) for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ranges)
    )
    return list(itertools.islice(itertools.chain.from_iterable(spans), most))
