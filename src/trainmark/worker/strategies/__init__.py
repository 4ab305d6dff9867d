"""Ways of exchanging gradients between ranks."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import nn

from ..workload import Part
from .ddp import DataParallel


class Strategy(Protocol):
    def wrap(self, part: Part, device: torch.device) -> nn.Module:
        """The module to call in place of the part's own, so that its backward pass averages gradients."""


STRATEGIES: dict[str, Strategy] = {"ddp": DataParallel()}
