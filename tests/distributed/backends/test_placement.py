"""Which ranks share a host or a GPU."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.core.rank_info import RankInfo
from ddp_lab.distributed.backends.builtin import _shares_a_gpu
from ddp_lab.distributed.backends.placement import host_variables


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=12))
def test_each_hosts_ranks_count_from_0_however_they_are_spread(hosts):
    nodes = {}
    for rank, host in enumerate(hosts):
        found = host_variables(hosts, rank)
        assert (found["LOCAL_WORLD_SIZE"], found["GROUP_WORLD_SIZE"]) == (hosts.count(host), len(set(hosts)))
        nodes.setdefault((found["GROUP_RANK"], host), []).append(found["LOCAL_RANK"])
    assert [node for node, _ in nodes] == list(range(len(set(hosts))))
    assert all(local_ranks == list(range(len(local_ranks))) for local_ranks in nodes.values())


@pytest.mark.parametrize(("gpus", "is_shared"), [([0, 1, 2], False), ([4, 6, 7], False), ([0, 1, 1], True)])
def test_all_ranks_agree_on_whether_a_gpu_is_shared_whatever_their_local_ranks(monkeypatch, gpus, is_shared):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index))
    store = torch.distributed.HashStore()
    store.set_timeout(timedelta(seconds=10))

    def ask(rank):
        return _shares_a_gpu(store, RankInfo(rank, 3, gpus[rank], 1), torch.device("cuda", gpus[rank]))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, range(3))) == [is_shared] * 3
