"""worker_seed: the random streams of the data loader's workers."""

import os
import random
from collections import defaultdict
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info
from transformers import Trainer, set_seed

from ddp_lab.workloads.trainer.bench import Bench, Conformance, Control, Verdict

_WORKERS, _DRAWS = 2, 2  # of each worker
_GENERATORS = ("Python", "NumPy", "torch")

_UNSEEDED = Control("workers not seeded by rank", needs_peers=True)
_ENTROPY = Control("workers seeded by the system")

_Streams = dict[tuple[int, int, str], list[float]]  # by rank, worker and generator


class _Draws(Dataset[dict[str, Tensor]]):
    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        worker = get_worker_info()
        draws = [random.random(), numpy.random.random(), torch.rand((), dtype=torch.float64).item()]
        return {"worker": torch.tensor(worker.id if worker else -1), "draws": torch.tensor(draws, dtype=torch.float64)}


class _Listener(torch.nn.Module):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.rank = rank
        self.streams: _Streams = defaultdict(list)

    def forward(self, worker: Tensor, draws: Tensor) -> dict[str, Tensor]:
        for generator, draw in zip(_GENERATORS, draws[0].tolist(), strict=True):
            self.streams[self.rank, int(worker), generator].append(draw)
        return {"loss": self.weight.sum()}


def worker_seed(bench: Bench, control: Control | None) -> Verdict:
    first, again = _streams(bench, control), _streams(bench, control)
    wanted = bench.ctx.world_size * _WORKERS * len(_GENERATORS)
    holders = defaultdict(list)
    for (rank, worker, generator), draws in first.items():
        holders[generator, *draws].append(f"rank {rank} worker {worker}")
    twins = [f"{' and '.join(who[:2])} drew the same from {key[0]}" for key, who in holders.items() if len(who) > 1]
    repeated = sum(again.get(key) == draws for key, draws in first.items())
    return Verdict(
        len(holders) == repeated == wanted,
        f"Of {wanted} streams ({', '.join(_GENERATORS)}; {_WORKERS} workers a rank), {len(holders)} are distinct and "
        f"{repeated} the same when run again (limit: all){f': {twins[0]}' if twins else ''}.",
    )


def _streams(bench: Bench, control: Control | None) -> _Streams:
    class OwnLoader(Trainer):  # type: ignore[misc]
        def get_train_dataloader(self) -> Any:
            seed = _seed_from_system if control == _ENTROPY else None
            return self.accelerator.prepare(DataLoader(self.train_dataset, num_workers=_WORKERS, worker_init_fn=seed))

    ctx = bench.ctx
    model, rows = _Listener(ctx.rank), _Draws(ctx.world_size * _WORKERS * _DRAWS)
    arguments = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "dataloader_num_workers": _WORKERS}
    bench.trainer(model, arguments, OwnLoader if control else None, train_dataset=rows).train()
    return {key: draws for streams in bench.gather(dict(model.streams)) for key, draws in streams.items()}


def _seed_from_system(_worker: int) -> None:
    set_seed(int.from_bytes(os.urandom(4)))


WORKER_SEED = Conformance("worker_seed", worker_seed, [_UNSEEDED, _ENTROPY])
