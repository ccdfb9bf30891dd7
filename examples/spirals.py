from dataclasses import dataclass

import torch
from torch import nn

from ddp_lab import Batch, TrainingWorkload


@dataclass
class Spirals(TrainingWorkload):
    width: int = 64
    batch_size: int = 32

    def build_model(self, ctx):
        return nn.Sequential(nn.Linear(2, self.width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(self.width, 2))

    def build_optimizer(self, ctx, model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def batches(self, ctx):
        generator = torch.Generator().manual_seed(ctx.job.seed * ctx.world_size + ctx.rank)
        while True:
            arm = torch.randint(2, (self.batch_size,), generator=generator)
            radius = torch.rand(self.batch_size, generator=generator)
            points = torch.view_as_real(torch.polar(radius, 3 * radius + torch.pi * arm))
            yield Batch((points, arm), samples=self.batch_size)

    def loss(self, model, data):
        points, arm = data
        return nn.functional.cross_entropy(model(points), arm)
