"""The interface between the trainer and a strategy."""

from __future__ import annotations

import hashlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..frameworks.pytorch.tensors import bit_sums
from ..protocol import Spec
from ..workload import Part


@dataclass(frozen=True)
class WeightSummary:
    """What verification needs to know of all of a part's trainable weights."""

    checksum: str
    parameters: int
    is_finite: bool

    @classmethod
    def of(cls, sums: list[Any], weights: list[Tensor], is_finite: bool) -> WeightSummary:
        """Return the summary of weights that have these `bit_sums`."""
        checksum = hashlib.sha256(repr(sums).encode()).hexdigest()[:16]
        return cls(checksum, sum(weight.numel() for weight in weights), is_finite)


def make_contiguous(module: nn.Module) -> bool:
    """Convert channels-last weights to the default layout, for a library that needs it.

    Return whether any weight was not contiguous.
    """
    had_any = not all(weight.is_contiguous() for weight in module.parameters())
    for weight in module.parameters():
        if weight.dim() == 4:  # with one channel, both layouts count as contiguous
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return had_any


class Strategy:
    """Keeps the ranks' replicas of one part in sync. All ranks start from the same weights.

    The trainer calls `wrap`, makes the optimizer and calls `wrap_optimizer`. For each update it runs
    backward, calls `exchange`, clips, and steps the optimizer. `torch.distributed` is ready throughout.
    """

    trains_one_model: ClassVar[bool] = True  # if not, the ranks may end with different weights
    clips: ClassVar[bool] = False  # its optimizer does the part's clipping
    needs_whole_backward: ClassVar[bool] = False  # backward cannot be confined to the part's weights
    hooks_layers: ClassVar[bool] = False  # it works through hooks, which compiling would fuse away
    shards: ClassVar[bool] = False  # a rank holds only a share of each weight
    half_type: torch.dtype | None = None  # autocast's, where a strategy may send weights in it
    # The trainer sets these before it calls `wrap`.
    spec: Spec
    device: torch.device
    tensor_parallel_plan: dict[str, Any]

    def __init__(self, part: Part, megabytes: float | None, scaler: Any) -> None:
        self.part = part
        self.megabytes = megabytes  # the number in `--strategy NAME:MB`
        self.scaler = scaler  # a GradScaler in fp16, else None
        self.details: dict[str, Any] = {}  # recorded with the evidence

    def wrap(self, module: nn.Module) -> nn.Module:
        """Return the module to call in place of the part's module."""
        return module

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Return the optimizer to step in place of the part's optimizer."""
        return optimizer

    def micro_batch(self, number: int, count: int) -> AbstractContextManager[Any]:
        """Return a context for the forward and backward pass of micro-batch `number` of `count`.

        Numbers start at 1. `exchange` is called only after the last micro-batch.
        """
        return nullcontext()

    def exchange(self, weights: list[Tensor]) -> None:
        """Put the mean over the ranks in each weight's `grad`, unless a wrapper has already done so."""

    def flush(self) -> None:
        """Finish all deferred work. The clock stops after this."""

    def settled(self) -> bool:
        """Return whether the strategy has finished measuring and planning. Warm-up lasts until then."""
        return True

    def whole(self, weight: Tensor) -> Tensor:
        """Return the full tensor of a weight, of which this rank may hold only a shard."""
        return weight

    def summarise(self, weights: list[Tensor]) -> WeightSummary:
        """Return a summary of the whole model, which is the same on all ranks if their replicas are."""
        sums = bit_sums(map(self.whole, weights)).tolist()
        return WeightSummary.of(
            sums, weights, all(bool(self.whole(weight).isfinite().all()) for weight in weights)
        )

    def named_weights(self) -> dict[str, Tensor]:
        """Return this rank's weights, by their names in the module that the workload made."""
        return dict(self.part.module.named_parameters())

    def unseen_bytes(self, weights: list[Tensor]) -> int:
        """Return the bytes that an update all-reduces without going through `torch.distributed`."""
        return 0

    def varying_bytes(self) -> int:
        """Return the bytes all-reduced so far in messages whose size depends on the batch.

        The report takes their mean over the timed window, since a few inspected steps need not be typical.
        """
        return 0

    def stop(self) -> bool:
        """Undo any hook that would still communicate, and return False if that is not possible.

        The trainer calls this before it goes on without the wrappers, to time a step without communication.
        """
        return True


class NoExchange(Strategy):
    """Each rank trains a separate model, which shows the throughput without communication."""

    trains_one_model = False
