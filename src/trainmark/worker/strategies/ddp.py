"""PyTorch's DistributedDataParallel."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from ..frameworks.pytorch import compat
from ..workload import Part


@dataclass(frozen=True)
class DataParallel:
    compress: bool  # send gradients as fp16

    def wrap(self, part: Part) -> nn.Module:
        # Each rank keeps its own batch-norm statistics. Broadcasting them would add a collective to
        # every forward pass, and break a part that is called twice before one update.
        wrapped = nn.parallel.DistributedDataParallel(
            part.module,
            gradient_as_bucket_view=True,
            find_unused_parameters=part.has_unused_weights,
            **compat.ddp_without_buffer_broadcast(),
        )
        if self.compress:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            wrapped.register_comm_hook(None, fp16_compress_hook)
        return wrapped

    def wrap_optimizer(self, part: Part, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        return optimizer
