"""All ends of a mesh in one process, where the order of events can be chosen."""

import os
import socket
from contextlib import closing
from unittest.mock import patch

import pytest

from ddp_lab.distributed.ulysses.mesh import Mesh, PeerLost


@pytest.fixture
def meshes():
    meshes = [Mesh(rank, 3, timeout_s=5) for rank in range(3)]
    for mesh in reversed(meshes):  # so that rank 0 listens to rank 2 first
        mesh.dial([other.address for other in meshes])
    for mesh in meshes:
        mesh.answer()
    yield meshes
    for mesh in meshes:
        mesh.close()


def test_a_rank_that_left_over_a_death_is_not_blamed_for_it(meshes):
    meshes[0]._links[2].send(b"unread, so that rank 2 resets the link when it leaves")
    meshes[2]._links[0].send(b"its ballot")
    meshes[1].close()
    meshes[2].close()
    with patch.object(socket.socket, "send"), pytest.raises(PeerLost, match="rank 1 of the group"):
        meshes[0].all_gather(b"a ballot that went out before")


def test_a_failed_swap_keeps_no_file(meshes):
    with open(os.devnull) as file:
        socket.send_fds(meshes[2]._links[0], [b"file"], [file.fileno()])
        meshes[1].close()
        before = set(os.listdir("/proc/self/fd"))
        with pytest.raises(PeerLost):
            meshes[0].swap_files(file.fileno())
        assert len(os.listdir("/proc/self/fd")) == len(before) - 2  # less its two links


def test_a_file_that_cannot_be_sent_arrives_as_none(meshes):
    for peer in meshes[1:]:
        peer._links[0].send(b"none")
    assert meshes[0].swap_files(-1) == {1: None, 2: None}
    assert meshes[1]._links[0].recv(16) == b"none"


def test_another_user_is_not_taken_for_a_rank():
    with closing(Mesh(0, 2, timeout_s=5)) as mesh, closing(Mesh(1, 2, timeout_s=5)) as caller:
        caller.dial([mesh.address])
        with patch.object(os, "geteuid", return_value=os.geteuid() + 1), pytest.raises(BlockingIOError):
            mesh.answer()
