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


def test_the_stores_host_stays_until_the_others_need_it_no_more():
    store = dist.HashStore()
    store.set("ddp_lab/done/1", "")  # rank 1 has come, and has yet to ask for the others
    with ThreadPoolExecutor(1) as pool:
        host = pool.submit(await_all, store, 0, 2)
        assert not wait([host], 0.2).done
        await_all(store, 1, 2)
        assert host.result(30) is None


def test_a_rank_that_never_comes_is_no_error_of_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("ddp_lab.recorder.inject.stopper._PATIENCE_S", 0.01)
    store = dist.FileStore(str(tmp_path / "store"), 2)
    await_all(store, 0, 2)
    assert store.check(["ddp_lab/done/0"])
