"""Supervises a user's script or command: starts it, passes signals on, monitors it, and concludes.

The job needs nothing from here. Whatever fails in this process, the job is left to run, and its ranks are stopped only
for a proved deadlock, at the user's hang_timeout_s, or where the lab is their launcher and one of them has died.
"""

import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.phrases import warn
from ddp_lab.core.runs import attempts
from ddp_lab.core.runs.events import Process
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Check, Coverage, Ending, Exit, Finding, Reason, Result
from ddp_lab.launch.agent import SCRIPT_GRACE_S
from ddp_lab.launch.launchers.base import Launch, Ranks
from ddp_lab.launch.launchers.command import CommandRanks
from ddp_lab.launch.monitor import SETTLE_S, Monitor, Verdict
from ddp_lab.launch.signals import INTERRUPTS, Interrupts, noting_signals, passing_signals_on
from ddp_lab.launch.supervisor import record_conclusion, refuse, start_ranks
from ddp_lab.recorder import sandbox

_TICK_S = 0.4
_WINDING_DOWN_S = 120.0
_QUIET_S = 3.0  # without a heartbeat, after which a rank that outlives its command is taken for gone


def supervise_script(launch: Launch, on_finding: Callable[[Finding], None]) -> Result:
    with noting_signals() as interrupts, launch.folder.pinned() as folder:
        started = time.monotonic()
        folder.reserve_conclusion()  # first, since a new file would make a wrapper's `rm -r outputs` fail
        try:
            ranks = start_ranks(replace(launch, pinned_folder=folder))
        except (InvalidInput, Unsupported) as error:
            return refuse(launch, error)
        supervisor = _Supervisor(launch, folder, interrupts, on_finding, started)
        with passing_signals_on(ranks.send_signal, interrupts), closing(ranks):
            if interrupts:  # before there was anybody to pass them on to
                ranks.send_signal(signal.SIGTERM)
            if isinstance(ranks, CommandRanks):
                supervisor.follow_command(ranks)
            elif launch.server is None:
                supervisor.follow_own_ranks(ranks)
            else:
                supervisor.follow_connected_ranks(ranks)
        if launch.job.workload.arguments.get("sandbox"):
            sandbox.clear(launch.folder.path)
        try:
            return record_conclusion(replace(launch, folder=RunFolder(folder.path.resolve())), supervisor.ending)
        except (InvalidInput, OSError):
            return supervisor.result_from_memory()


class _Supervisor:
    def __init__(
        self,
        launch: Launch,
        folder: RunFolder,
        interrupts: Interrupts,
        on_finding: Callable[[Finding], None],
        started: float,
    ) -> None:
        self._launch, self._folder, self._interrupts = launch, folder, interrupts
        self._on_finding, self._started = on_finding, started
        self._monitors: dict[RunFolder, Monitor] = {}
        self.ending = Ending(time.time(), "finished")
        self._has_witness = launch.server is None

    def follow_own_ranks(self, ranks: Ranks) -> None:
        """As torchrun would: the first failure or interrupt ends all ranks, which get time to save."""
        verdict = None
        while not (ranks.wait(_TICK_S) or self._interrupts or (verdict := self._final_verdict(ranks))):
            pass
        self._end(verdict, None if verdict or self._interrupts else ranks.error())
        if verdict:
            ranks.terminate()
        if not ranks.wait(1) and verdict:
            self._tell(self._folder)
        if not ranks.wait(SCRIPT_GRACE_S - 1):
            ranks.send_signal(signal.SIGKILL)
            ranks.wait(2)
        self._await(lambda: self._folder.count_exits() >= self._launch.job.world_size)

    def follow_connected_ranks(self, ranks: Ranks) -> None:
        """This process may be killed once the ranks are gone. So it concludes first, and has them stopped after."""
        verdict = None
        while not (ranks.wait(_TICK_S) or (not self._interrupts and (verdict := self._final_verdict(ranks)))):
            pass
        exits = [self._folder.rank(rank).read(Exit) for rank in range(self._launch.job.world_size)]
        if all(exit and -exit.code in INTERRUPTS for exit in exits) and not self._interrupts:  # by their launcher
            self._interrupts.append(min(exit.time for exit in exits if exit))
        if verdict and (verdict != "dead" or self._launch.job.launcher.name != "external"):
            ranks.terminate()
        self._end(verdict, None if verdict or self._interrupts else ranks.error())

    def _final_verdict(self, ranks: Ranks) -> Verdict | None:
        verdict = self._verdict(self._folder)
        if verdict and verdict != "hung" and not ranks.wait(SETTLE_S) and verdict == "failing":
            self._tell(self._folder)
        return None if verdict == "failing" else verdict

    def follow_command(self, command: CommandRanks) -> None:
        """A dead rank is reported and left to the user's launcher. The command itself is never stopped."""
        settled: set[RunFolder] = set()
        while not command.wait(_TICK_S) or (command.status == 0 and self._outlive_their_command()):
            with suppress(OSError):
                for folder in attempts.of_command(self._folder):
                    if folder not in settled and not self._is_winding_down() and self._settle(folder, command):
                        settled.add(folder)
                if self._launch.job.workload.arguments.get("stop_after_steps") and self._end_early(command):
                    return
        self._await_exits()
        self._end(None, command.error(), command.status)

    def _is_winding_down(self) -> bool:
        """Ranks that save after an interrupt leave in any order, and that is no fault."""
        return bool(self._interrupts) and time.time() - self._interrupts[-1] < _WINDING_DOWN_S

    def _settle(self, folder: RunFolder, command: CommandRanks) -> bool:
        """Look at one of the command's jobs, and say whether there is no more to do about it."""
        is_over = attempts.is_over(folder)
        verdict = self._verdict(folder)
        if verdict and not is_over:
            command.wait(SETTLE_S)
        if verdict in ("deadlock", "hung") and not is_over:
            folder.write_ending(Ending(time.time(), _REASONS[verdict]))  # the ranks' sidecars obey it
        if verdict:
            self._tell(folder)
        return is_over or verdict in ("deadlock", "hung")

    def _end_early(self, command: CommandRanks) -> bool:
        for folder in attempts.of_command(self._folder):
            if (world := folder.read_world()) and folder.has_ended_early(world.size):
                found = [rank.journal.last(Process) for rank in read_evidence(folder, 0).ranks]
                command.kill_launchers([each.pid for each in found if each and each.host == socket.gethostname()])
                command.wait(2)
                folder.write_ending(Ending(time.time(), "finished"))  # the ranks wait for it
                self._await_exits()
                self._end(None, None, 0)
                return True
        return False

    def _outlive_their_command(self) -> bool:
        """Whether it has left ranks in the background."""
        with suppress(OSError):
            running = [folder for folder in attempts.of_command(self._folder) if not attempts.is_over(folder)]
            if not self._interrupts and any(folder.heartbeat_age_s() < _QUIET_S for folder in running):
                self._has_witness = False
                time.sleep(_TICK_S)
                return True
        return False

    def _await_exits(self) -> None:
        self._await(lambda: all(map(attempts.is_over, attempts.of_command(self._folder))))

    def _await(self, have_exited: Callable[[], bool]) -> None:
        """A sidecar writes down its rank's end just after the launcher has seen it."""
        deadline = time.monotonic() + 1
        with suppress(OSError):
            while not have_exited() and time.monotonic() < deadline:
                time.sleep(0.02)

    def _verdict(self, folder: RunFolder) -> Verdict | None:
        if folder not in self._monitors:
            self._monitors[folder] = Monitor(folder, self._launch.job.hang_timeout_s, self._on_finding)
        try:
            return self._monitors[folder].verdict()
        except Exception as error:
            warn(f"{self._launch.folder.path} cannot be read ({type(error).__name__}). The job goes on, unwatched.")
            return None

    def _tell(self, folder: RunFolder) -> None:
        """Say why the job fails now, since its ranks may take long to leave."""
        with suppress(Exception):
            self._monitors[folder].tell()

    def _end(self, verdict: Verdict | None, error: str | None = None, status: int | None = None) -> None:
        reason = "interrupted" if self._interrupts else _REASONS[verdict]
        moment = self._interrupts[0] if self._interrupts else time.time()
        self.ending = Ending(moment, reason, time.monotonic() - self._started, error, exit_status=status)
        self.ending = replace(self.ending, is_witnessed=self._has_witness and reason == "finished")
        with suppress(OSError):
            if status is not None:
                attempts.put_last_on_top(self._folder)
                if (stop := self._folder.read_ending()) and not self._interrupts:
                    self.ending = replace(self.ending, time=stop.time, reason=stop.reason)
            self._folder.write_ending(self.ending)

    def result_from_memory(self) -> Result:
        """For a job whose folder is gone: by what was seen until then, and by how it ended."""
        job, ending, monitors = self._launch.job, self.ending, self._monitors.values()
        errors = [finding for monitor in monitors for finding in monitor.errors]
        world_size = max((monitor.ranks_seen for monitor in monitors), default=0)
        error = ending.launcher_error or (None if world_size else "No rank was recorded, so nothing was checked.")
        has_passed = ending.reason == "finished" and not (error or errors)
        return Result(
            "interrupted" if ending.reason == "interrupted" else "passed" if has_passed else "failed",
            job.workload.name,
            world_size,
            job.backend.name,
            job.launcher.name,
            job.precision.name,
            job.name,
            error=error,
            checks=[Check("diagnosis", None, "the run folder was removed while the job ran")],
            findings=errors,
            exit_status=ending.exit_status,
            coverage=Coverage([], {"the whole job": "its run folder was removed"}),
        )


_REASONS: dict[Verdict | None, Reason] = {None: "finished", "dead": "failed", "deadlock": "failed", "hung": "hung"}
