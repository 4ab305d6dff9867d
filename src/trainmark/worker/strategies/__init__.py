"""Ways of exchanging gradients between ranks."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import nn

from ..workload import Part
from .ddp import DataParallel
from .horovod import Horovod


class Strategy(Protocol):
    def wrap(self, part: Part) -> nn.Module:
        """The module to call in place of the part's own."""

    def wrap_optimizer(self, part: Part, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer: ...


STRATEGIES: dict[str, Strategy] = {
    "ddp": DataParallel(compress=False),
    "ddp-fp16": DataParallel(compress=True),
    "horovod": Horovod(compress=False, adasum=False),
    "horovod-fp16": Horovod(compress=True, adasum=False),
    "horovod-adasum": Horovod(compress=False, adasum=True),
    "horovod-adasum-fp16": Horovod(compress=True, adasum=True),
}
