"""How ranks under the user's own launcher learn the job's key, and that nobody else does."""

import os
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from torch.distributed import TCPStore

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.rank_info import find_rank_info
from ddp_lab.launch.control.connection import call
from ddp_lab.launch.control.handshake import Hello
from ddp_lab.launch.control.server import ControlServer
from ddp_lab.launch.launchers import meeting as meetings
from ddp_lab.launch.launchers.key_exchange import StoreClient
from ddp_lab.launch.launchers.meeting import Meeting
from harness import wait_for


def srun(rank):
    numbers = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_TASKS_PER_NODE": 2, "NODEID": 0}
    return {f"SLURM_{name}": str(n) for name, n in (numbers | {"PROCID": rank, "LOCALID": rank}).items()}


def torchrun(rank):
    sizes = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return sizes | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": str(os.getpid())}


def mpirun(rank):
    numbers = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank, "LOCAL_SIZE": 2}
    return {f"OMPI_COMM_WORLD_{name}": str(n) for name, n in numbers.items()} | {"PMIX_NAMESPACE": str(os.getpid())}


@pytest.fixture
def meet(tmp_path, monkeypatch):
    """Makes the meeting of a rank that sees nothing but the folder `disk`. Rank 0's has a server."""

    def make(environ, disk="shared"):
        folder, info = tmp_path / disk, find_rank_info(environ)
        folder.mkdir(exist_ok=True)
        monkeypatch.setenv("HOME", str(folder))
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        meeting = Meeting(info, environ, folder)
        if info.rank == 0:
            servers.callback(ControlServer(meeting.listen(), meeting.key, info.world_size).close)
        return meeting

    with ExitStack() as servers:
        yield make


def is_admitted(meeting):
    if found := meeting.greet(Hello(1, None)):
        found[0].close()
    return bool(found)


@pytest.mark.parametrize("launcher", [srun, torchrun, mpirun])
def test_the_jobs_variables_do_not_give_its_key(meet, launcher, tmp_path):
    first, stranger = meet(launcher(0)), meet(launcher(1), "elsewhere")
    assert call("127.0.0.1", first.ports[0], stranger.key) is None
    assert not is_admitted(stranger) and is_admitted(meet(launcher(1)))
    (note,) = (tmp_path / "shared").iterdir()
    assert note.stat().st_mode & 0o777 == 0o600
    first.clear()
    assert not note.exists()


@pytest.mark.parametrize(
    ("launcher", "name"),
    [(torchrun, "DDP_LAB_KEY"), (mpirun, "OMPI_MCA_orte_precondition_transports"), (srun, "PMI_SHARED_SECRET")],
)
def test_a_secret_that_all_ranks_have_needs_no_note(meet, launcher, name, tmp_path):
    meet(launcher(0) | {name: "one"})
    assert not list((tmp_path / "shared").iterdir())
    assert [is_admitted(meet(launcher(1) | {name: value}, "elsewhere")) for value in ("other", "one")] == [False, True]


@pytest.mark.parametrize("flaw", ["mode", "owner"])
def test_a_key_in_a_note_that_is_not_private_is_not_used(meet, tmp_path, monkeypatch, flaw):
    meet(srun(0))
    if flaw == "mode":
        next((tmp_path / "shared").iterdir()).chmod(0o640)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not is_admitted(meet(srun(1)))


def test_no_key_is_written_where_the_file_system_would_not_keep_it_private(meet, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert meet(srun(0)).key not in next((tmp_path / "shared").iterdir()).read_text()


def test_other_files_with_the_notes_name_do_no_harm(meet, tmp_path):
    meet(srun(0))
    (note,) = (tmp_path / "shared").iterdir()
    os.mkfifo(f"{note}pipe")
    os.mkdir(f"{note}folder")
    for number, text in enumerate(["", "[1]", '{"key": 1, "addresses": 2}', '{"key": "old", "addresses": []}']):
        with open(f"{note}{number}", "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(text)
    assert is_admitted(meet(srun(1)))


def test_a_rank_that_cannot_learn_the_key_says_so_but_waits_for_a_late_rank_0(meet, monkeypatch):
    monkeypatch.setattr(meetings, "_NOTE_LAG_S", 0)
    second = meet(srun(1), "elsewhere")
    assert not any(is_admitted(second) for _ in range(3))
    meet(srun(0))
    with pytest.raises(Unsupported, match="same random DDP_LAB_KEY"):
        wait_for(lambda: is_admitted(second), 10)


@pytest.mark.parametrize("given", [{}, {"DDP_LAB_KEY": "one"}])
def test_a_node_that_joins_an_elastic_job_has_counted_no_restart(meet, given):
    first = meet(torchrun(0) | given | {"TORCHELASTIC_RESTART_COUNT": "2"})
    second = meet(torchrun(1) | given | {"TORCHELASTIC_RESTART_COUNT": "0"})
    assert first.ports[0] in second.ports and is_admitted(second)


def test_the_next_attempt_meets_while_the_last_ones_server_is_still_up(meet):
    attempts = []
    for _ in range(2):
        attempts.append((meet(torchrun(0)), meet(torchrun(1))))
        assert is_admitted(attempts[-1][1])
    assert [first.key for first, _ in attempts] == [second.key for _, second in attempts]
    assert attempts[0][0].key != attempts[1][0].key


def test_a_new_key_replaces_the_last_attempts_in_torchruns_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    store.set("entry", "old")
    first, second = (StoreClient("127.0.0.1", str(port), "entry") for _ in range(2))
    with closing(first), closing(second):
        assert wait_for(second.latest) == "old"
        first.offer("new")
        wait_for(lambda: second.latest() == "new")


def test_a_proof_of_the_key_holds_only_for_the_port_that_was_called(meet):
    first = meet(srun(0))

    def forward(source, target):
        with suppress(OSError):
            while data := source.recv(4096):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    with socket.create_server(("127.0.0.1", 0)) as relay, ThreadPoolExecutor() as pool:
        relay.settimeout(10)
        connection = pool.submit(call, "127.0.0.1", relay.getsockname()[1], first.key)
        with relay.accept()[0] as caller, socket.create_connection(("127.0.0.1", first.ports[0])) as server:
            for ends in ((caller, server), (server, caller)):
                threading.Thread(target=forward, args=ends, daemon=True).start()
            assert connection.result(20) is None


def test_under_mpirun_a_store_on_the_users_port_gets_the_key_only_if_it_is_the_jobs_own():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        environ = mpirun(0) | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "MASTER_ADDR": "a", "MASTER_PORT": str(port)}
        assert meetings._store_port(find_rank_info(environ), environ) is None
    assert meetings._store_port(find_rank_info(environ), environ) == port
