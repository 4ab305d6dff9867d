"""The input pipeline alone: read, decode, crop, flip, copy to the device and normalise."""

from __future__ import annotations

import torch
from torch import Tensor

from ..workload import Trainer
from .inputs import PhotoWorkload


class Loader(PhotoWorkload):
    trains = False

    def build(self) -> None:
        torch.set_num_threads(1)  # waiting OpenMP threads would spin on the cores that decode
        self.use_images(self.pick(full=224, small=224, tiny=32), channels=3, classes=1000)

    def step(self, batch: tuple[Tensor, Tensor], trainer: Trainer) -> int:
        return len(batch[0])
