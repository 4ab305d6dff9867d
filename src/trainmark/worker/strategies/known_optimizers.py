"""Which optimizers the strategies that take an optimizer apart are known to leave unchanged."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from ..protocol import UnsupportedError

# Each updates a weight from that weight's own gradient and state, and keeps no state elsewhere.
WEIGHT_BY_WEIGHT = (
    "SGD",
    "Adam",
    "AdamW",
    "Adadelta",
    "Adagrad",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
)
# Each is the same when it is made again from its parameter groups alone.
DEFINED_BY_GROUPS = ("SGD", "Adam", "AdamW")


def require_one_of(names: tuple[str, ...], optimizer: Optimizer, reason: str) -> None:
    """Raise UnsupportedError unless the optimizer is one of these of torch.optim. A subclass is not."""
    if not any(type(optimizer) is getattr(torch.optim, name) for name in names):
        raise UnsupportedError(
            f"{reason}, which may change what {type(optimizer).__name__} computes; "
            f"use --strategy ddp, or one of torch.optim's {', '.join(names)}"
        )
