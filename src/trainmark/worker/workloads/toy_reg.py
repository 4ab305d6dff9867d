"""One linear layer fits a quartic. Nearly all of its time is the framework's overhead."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from ..workload import SGD, Part, Trainer, Workload

DEGREE = 4


class Regression(Workload):
    def build(self) -> None:
        self.model = Part(nn.Linear(DEGREE, 1), SGD(lr=0.01))
        self.powers = torch.arange(1.0, DEGREE + 1)
        self.coefficients = 2 * torch.randn(DEGREE)

    def step(self, batch: None, trainer: Trainer) -> int:
        features = torch.randn(self.batch, 1, device=self.device) ** self.powers
        target = (features * self.coefficients).sum(1, keepdim=True) + 1
        target += 0.01 * torch.randn_like(target)  # an exact fit would leave the weights standing still
        trainer.update(self.model, F.smooth_l1_loss(self.model(features), target))
        return self.batch
