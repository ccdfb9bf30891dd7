import pytest

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.distributed import network
from ddp_lab.launch.control.handshake import Dismissed, Hello, await_welcome, greet
from ddp_lab.launch.control.server import Hub


@pytest.fixture
def hub():
    made = Hub(network.listen(0, loopback=True), "key", world_size=2)
    yield made
    made.close()


def test_only_the_jobs_own_ranks_are_admitted_and_each_once(hub, tmp_path):
    endpoints = [(network.LOOPBACK, hub.port)]
    assert greet(endpoints, "another job's key", Hello(1, None)) is None
    assert greet(endpoints, "key", Hello(2, None)) is None
    lines = [greet(endpoints, "key", hello)[0] for hello in (Hello(1, None), Hello(0, 4711))]
    assert greet(endpoints, "key", Hello(1, None)) is None
    hub.offer(RunFolder(tmp_path), {"job": "this one"})
    assert [(welcome["job"], welcome["master_port"]) for welcome in map(await_welcome, lines)] == [
        ("this one", 4711)
    ] * 2


def test_a_rank_that_waits_for_rank_0_is_sent_home(hub):
    line, _ = greet([(network.LOOPBACK, hub.port)], "key", Hello(1, None))
    hub.release(2)
    with pytest.raises(Dismissed) as dismissal:
        await_welcome(line)
    assert dismissal.value.status == 2
