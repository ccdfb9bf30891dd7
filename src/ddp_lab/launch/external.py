"""Joins ranks that the user's own launcher started. Rank 0 starts the supervisor beside itself."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.control.connection import Connection
from ddp_lab.launch.control.handshake import Dismissed, Hello
from ddp_lab.launch.control.server import ControlServer
from ddp_lab.launch.launchers.meeting import Meeting
from ddp_lab.launch.member import take_part
from ddp_lab.launch.signals import WARNINGS

_PATIENCE_S = 10.0  # before a rank asks how long the job would have it wait
_SCRIPT_PATIENCE_S = 60.0
_STRAGGLERS_S = 5.0  # for ranks that arrive after the job was refused


def join(
    info: RankInfo,
    supervise: Callable[[ControlServer], int],
    without_rank_0: Callable[[float, str], int | None],
    find_secrets: Callable[[], Mapping[str, str]] = dict,
    note_folder: Path | None = None,
    go_alone: Callable[[str], None] = lambda reason: None,
) -> int:
    """Returns the job's exit status, on every rank.

    `supervise` runs once, in a process of its own. While that does not answer, `without_rank_0` gets the seconds
    waited and some advice, and returns an exit status to give up with. Before a rank gives up, `go_alone` gets the
    reason, and may run it without a supervisor.
    """
    meeting = Meeting(info, os.environ, note_folder or Path.cwd())
    if info.rank == 0:
        with meeting.listen() as listener:
            sys.stdout.flush()
            if (between := os.fork()) == 0:  # twice, so that a script has no child that it does not know of
                if os.fork() == 0:
                    _be_supervisor(ControlServer(listener, meeting.key, info.world_size), meeting, supervise)
                os._exit(0)
            os.waitpid(between, 0)

    def greet_rank_0(hello: Hello) -> tuple[Connection, str]:
        started = time.monotonic()
        try:
            while not (found := meeting.greet(hello)):
                waited_s = time.monotonic() - started
                if waited_s >= _SCRIPT_PATIENCE_S:
                    go_alone(f"Nothing was heard of rank 0's supervisor. {meeting.advice()}")
                if waited_s >= _PATIENCE_S and (status := without_rank_0(waited_s, meeting.advice())) is not None:
                    raise Dismissed(status)
                time.sleep(min(1.0, 0.02 + waited_s / 10))
        except Unsupported as error:
            go_alone(str(error))
            print(f"error: {error}", file=sys.stderr)
            raise Dismissed(2) from None
        finally:
            meeting.close()
        return found

    return take_part(info, greet_rank_0, find_secrets)


def _clear_once_all_have_come(server: ControlServer, meeting: Meeting) -> None:
    server.wait(lambda: len(server.agents) == server.world_size, None)
    meeting.clear()


def _be_supervisor(server: ControlServer, meeting: Meeting, supervise: Callable[[ControlServer], int]) -> NoReturn:
    status = 1
    try:
        os.setsid()  # it must outlive the ranks, which their launcher may kill by process group
        for number in WARNINGS:  # a scheduler sends them to every process
            signal.signal(number, signal.SIG_IGN)
        meeting.publish()
        threading.Thread(target=_clear_once_all_have_come, args=(server, meeting), daemon=True).start()
        status = supervise(server)
    except (InvalidInput, Unsupported) as error:
        print(f"error: {Secrets(os.environ).scrub(str(error))}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            server.wait(lambda: len(server.agents) == server.world_size, _STRAGGLERS_S if status == 2 else 0)
            meeting.clear()
            server.release(status)
            # Closing a connection with unread messages on it would reset it, and the status could be lost.
            server.wait(lambda: all(agent.has_hung_up for agent in server.agents), 1.0)
            os._exit(status)
