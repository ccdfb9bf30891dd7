"""Ranks that may be on other hosts, so that their agents connect to the supervisor's control server."""

import secrets
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ddp_lab.core import network
from ddp_lab.core.runs.records import Contact, Exit, Exiting
from ddp_lab.launch.control import KEY_VARIABLE, SERVER_VARIABLE
from ddp_lab.launch.control.server import Client, ControlServer
from ddp_lab.launch.launchers.base import Launch, Ranks
from ddp_lab.launch.launchers.program import ProgramRanks
from ddp_lab.launch.signals import INTERRUPTS

_SILENT_S = 3.0  # three of an agent's rounds
_GONE_S = 30.0  # without any rank's heartbeat
_LEAST_START_S, _MOST_START_S = 10.0, 600.0


@dataclass(frozen=True)
class Starter:
    """A program of the supervisor's that starts some of the ranks."""

    program: ProgramRanks
    ranks: range
    host: str | None = None


def start_limit_s(timeout_s: float | None) -> float:
    """How long to wait for a node to start: as long as torch would. A prolog of some minutes is no hang."""
    return max(_LEAST_START_S, timeout_s or _MOST_START_S)


def open_server(world_size: int, *, loopback: bool) -> tuple[ControlServer, dict[str, str]]:
    """A control server on a free port, and the variables that lead to it."""
    key = secrets.token_hex(16)
    server = ControlServer(network.listen(0, loopback=loopback), key, world_size)
    addresses = [network.LOOPBACK] if loopback else network.own_addresses()
    return server, {SERVER_VARIABLE: " ".join([str(server.port), *addresses]), KEY_VARIABLE: key}


class ConnectedRanks(Ranks):
    """Without `starters` the user's own launcher has started them, and the server's owner releases them."""

    def __init__(self, launch: Launch, server: ControlServer, starters: Sequence[Starter] = ()) -> None:
        self._folder, self._server, self._starters = launch.pinned_folder or launch.folder, server, starters
        self._start_limit_s = start_limit_s(launch.job.timeout_s)
        self._started_at = self._checked_at = time.monotonic()
        self._is_stopping, self._is_program = False, launch.program is not None
        self._heartbeats: dict[str, float] = {}
        self._contact = Contact(secrets.token_hex(8))
        self._folder.write_contact(self._contact)
        welcome = {
            "run_id": self._contact.run_id,
            "folder": str(launch.folder.path),
            "job": self._folder.read_job(),
            "is_program": launch.program is not None,
            "is_beside_rank_0": not starters,
            "cwd": str(Path.cwd()) if starters else None,
        }
        server.offer(self._folder, welcome)

    def wait(self, timeout_s: float) -> bool:
        have_ended = self._server.wait(self._have_ended, timeout_s)
        have_ended |= bool(self._starters) and all(starter.program.wait(0) for starter in self._starters)
        if not self._is_program:
            self._note_killed_agents()
        if not self._is_stopping and (have_ended or time.monotonic() - self._checked_at >= 0.5):
            self._checked_at = time.monotonic()
            contact = replace(self._with_absent(), lost=self._lost())
            with suppress(OSError):
                if contact != self._contact:
                    self._folder.write_contact(contact)
                    self._contact = contact
        return have_ended

    def terminate(self) -> None:
        self._is_stopping = True
        self._server.stop(at_release=self._is_program and not self._starters)

    def send_signal(self, number: int) -> None:
        if self._starters:  # else the user's launcher has signalled the ranks as it saw fit
            self._is_stopping |= number in INTERRUPTS
            self._server.pass_on(number)

    def close(self) -> None:
        if self._starters and (self._is_stopping or not self._is_program or self.wait(0)):
            self._server.release(0)
            deadline = time.monotonic() + (3 if self._server.agents else 0)
            for starter in self._starters:
                starter.program.wait(max(0.0, deadline - time.monotonic()))
                starter.program.terminate()
            self._server.close()
            for starter in self._starters:
                starter.program.wait(max(0.0, deadline + 2 - time.monotonic()))
                starter.program.kill()

    def error(self) -> str | None:
        failed = [agent for agent in self._server.agents if agent.code and self._is_program]
        errors = [starter.program.error() for starter in self._starters]
        errors += [f"Rank {agent.ranks[0]} exited with status {agent.code}." for agent in failed]
        return next(filter(None, errors), None)

    def were_interrupted(self) -> bool:
        # The supervisor's own starters signal the agents when something else has gone wrong.
        return self._server.was_signalled and not self._starters

    def _have_ended(self) -> bool:
        agents = self._server.agents
        if self._is_stopping:
            agents = [agent for agent in agents if agent.shares_folder is not None]
        elif len(agents) < self._server.world_size and not self._runs_without_some():
            have_left = all(agent.has_exited and agent.has_hung_up for agent in agents)
            return self._is_deserted() and (have_left or self._is_late())
        return all(map(self._is_over, agents))

    def _is_deserted(self) -> bool:
        """Scripts that have come and gone will form no group with those that are yet to come."""
        agents = self._server.agents
        return self._is_program and not self._starters and bool(agents) and all(map(self._is_over, agents))

    def _patience_s(self) -> float:
        """For a rank to start."""
        return _LEAST_START_S if self._is_deserted() else self._start_limit_s

    def _is_late(self) -> bool:
        return time.monotonic() - self._started_at >= self._patience_s()

    def _is_over(self, agent: Client) -> bool:
        return agent.has_exited or (agent.has_hung_up and self._is_gone(agent))

    def _is_gone(self, agent: Client) -> bool:
        """A script outlives its sidecar. Then only its starter, or its own last record, says that it has ended."""
        if not self._is_program or self._is_stopping:
            return True
        files = self._folder.rank(agent.ranks[0])
        return not self._starters and (files.read(Exiting) is not None or self._folder.heartbeat_age_s() >= _GONE_S)

    def _runs_without_some(self) -> bool:
        """A script's rank that cannot reach the supervisor runs unwatched, and the group forms all the same."""
        return self._is_program and not self._starters and bool(self._folder.rank(0).read_env().get("backend"))

    def _note_killed_agents(self) -> None:
        """When a parent agent is killed, the kernel kills its rank."""
        for agent in self._server.agents:
            if agent.has_hung_up and not agent.has_exited:
                agent.has_exited, files = True, self._folder.rank(agent.ranks[0])
                if files.read(Exit) is None:
                    files.write(Exit(time.time(), -signal.SIGKILL, time.time() if self._is_stopping else None))

    def _with_absent(self) -> Contact:
        clients = [client for client in self._server.clients if not (client.is_node and client.has_hung_up)]
        absent = set(range(self._server.world_size)).difference(*(client.ranks for client in clients))
        failed = [starter for starter in self._starters if absent & set(starter.ranks) and starter.program.wait(0)]
        if self._contact.absent or not absent or self._runs_without_some():
            return self._contact
        if failed:
            absent &= {rank for starter in failed for rank in starter.ranks}
            detail = [line for starter in failed[:3] for line in (starter.program.error() or "").splitlines()]
        elif self._is_late():
            detail = [f"nothing was heard of them for {self._patience_s():g} s"]
        else:
            return self._contact
        hosts = [starter.host for starter in self._starters if starter.host and absent & set(starter.ranks)]
        return replace(self._contact, absent=sorted(absent), absent_hosts=hosts, detail=detail)

    def _lost(self) -> dict[str, float]:
        """The silent ranks whose heartbeat no longer arrives through a shared folder either."""
        before, self._heartbeats = self._heartbeats, {}
        for agent in filter(_is_silent, self._server.agents):
            heartbeat = self._folder.rank(agent.ranks[0]).read_heartbeat()
            self._heartbeats[str(agent.ranks[0])] = heartbeat.time if heartbeat else 0.0
        return {rank: moment for rank, moment in self._heartbeats.items() if before.get(rank) == moment}


def _is_silent(agent: Client) -> bool:
    is_running = agent.shares_folder is not None and not (agent.has_exited or agent.has_hung_up)
    return is_running and time.monotonic() - agent.heard_at >= _SILENT_S


def carried(environment: dict[str, str]) -> dict[str, str]:
    """What the launcher must take to other hosts: the lab's variables, and how ranks communicate."""
    prefixes = ("DDP_LAB_", *network.SETTING_PREFIXES)
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(prefixes) and (name.startswith("DDP_LAB_") or not network.HOSTS_OWN_SETTING.search(name))
    }
