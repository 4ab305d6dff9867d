"""A workload of your own. Run it with `trainmark run examples/spirals.py`."""

import torch
from torch import nn
from torch.nn import functional as F

from trainmark.api import Adam, Part, Workload

ARMS = 5


class Spirals(Workload):
    """An MLP tells the arms of a spiral apart."""

    unit = "points"
    default_batch = 512

    def build(self):
        width = self.pick(full=4096, small=256, tiny=16)
        layers = [nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, ARMS)]
        self.model = Part(nn.Sequential(*layers), Adam(lr=1e-3), clip_norm=1.0)

    def batches(self):
        return [self.draw() for _ in range(16)]  # a list stays on the device

    def draw(self):
        arm, radius = torch.randint(ARMS, (self.batch,)), torch.rand(self.batch)
        angle = 2 * torch.pi * arm / ARMS + 4 * radius
        return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm

    def step(self, batch, trainer):
        points, arm = batch
        trainer.update(self.model, F.cross_entropy(self.model(points), arm))
        return len(points)
