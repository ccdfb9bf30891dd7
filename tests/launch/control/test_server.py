import pytest

from ddp_lab.core import network
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.launch.control.handshake import Dismissed, Hello, await_welcome, greet
from ddp_lab.launch.control.server import ControlServer


@pytest.fixture
def server():
    made = ControlServer(network.listen(0, loopback=True), "key", world_size=2)
    yield made
    made.close()


def test_only_the_jobs_own_ranks_are_admitted_and_each_once(server, tmp_path):
    endpoints = [(network.LOOPBACK, server.port)]
    assert greet(endpoints, "another job's key", Hello(1, None)) is None
    assert greet(endpoints, "key", Hello(2, None)) is None
    lines = [greet(endpoints, "key", hello)[0] for hello in (Hello(1, None), Hello(0, 4711))]
    assert greet(endpoints, "key", Hello(1, None)) is None
    server.offer(RunFolder(tmp_path), {"job": "this one"})
    assert [(welcome["job"], welcome["master_port"]) for welcome in map(await_welcome, lines)] == [
        ("this one", 4711)
    ] * 2


def test_a_rank_that_waits_for_rank_0_is_sent_home(server):
    connection, _ = greet([(network.LOOPBACK, server.port)], "key", Hello(1, None))
    server.release(2)
    with pytest.raises(Dismissed) as dismissal:
        await_welcome(connection)
    assert dismissal.value.status == 2
