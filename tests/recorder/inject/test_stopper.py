from concurrent.futures import ThreadPoolExecutor, wait

import torch.distributed as dist

from ddp_lab.recorder.inject.stopper import await_all


def test_no_rank_leaves_before_all_have_finished():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        early = [pool.submit(await_all, store, rank, 3) for rank in (0, 2)]
        assert not wait(early, 0.2).done
        last = pool.submit(await_all, store, 1, 3)
        assert [rank.result(30) for rank in (*early, last)] == [None] * 3


def test_a_store_whose_host_has_left_lets_the_rank_go():
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client = dist.TCPStore("127.0.0.1", host.port)
    del host
    assert await_all(client, 1, 2) is None
