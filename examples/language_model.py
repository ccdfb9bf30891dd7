"""An ordinary DDP script with a bug that never crashes: each rank averages its loss over its own number of tokens."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, PADDING = 100, 0


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-2)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    texts = [torch.arange(first, first + length) for first, length in torch.randint(2, 50, (4096, 2)).tolist()]
    loader = DataLoader(
        texts,
        options.batch_size,
        sampler=DistributedSampler(texts),
        collate_fn=lambda rows: pad_sequence(rows, batch_first=True, padding_value=PADDING),
    )
    layers = nn.Embedding(VOCABULARY, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, VOCABULARY)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    for _, tokens in zip(range(30), loader, strict=False):
        logits = model(tokens[:, :-1])
        nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=PADDING).backward()
        optimizer.step()
        optimizer.zero_grad()
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
