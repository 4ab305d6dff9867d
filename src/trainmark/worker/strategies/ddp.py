"""PyTorch's DistributedDataParallel."""

from __future__ import annotations

import torch
from torch import nn

from ..frameworks.pytorch import compat
from ..workload import Part


class DataParallel:
    def wrap(self, part: Part, device: torch.device) -> nn.Module:
        # Each rank keeps its own batch-norm statistics. Broadcasting them would add a collective to
        # every forward pass, and break a part that is called twice before one update.
        return nn.parallel.DistributedDataParallel(
            part.module,
            gradient_as_bucket_view=True,
            find_unused_parameters=part.has_unused_weights,
            **compat.ddp_without_buffer_broadcast(),
        )
