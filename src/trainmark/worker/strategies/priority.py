"""Strategies that defer each layer's update until its next use. They differ in what they send, and when."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch.optim import Optimizer

from .base import Strategy
from .known_optimizers import WEIGHT_BY_WEIGHT, require_one_of
from .p3.optimizer import ScheduledOptimizer


class Priority(Strategy):
    """Like `DensePriority`, but of an embedding table it sends only the rows that some rank looked up."""

    clips = hooks_layers = True
    by_need: ClassVar[bool] = True
    rows: ClassVar[bool] = True

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        require_one_of(WEIGHT_BY_WEIGHT, optimizer, "priority and layerwise update one layer at a time")
        self._optimizer = ScheduledOptimizer(
            self.part.module,
            optimizer,
            by_need=self.by_need,
            rows=self.rows,
            slice_megabytes=self.megabytes,
            clip_norm=self.part.clip_norm,
            clip_value=self.part.clip_value,
            scaler=self.scaler,
        )
        self.details = self._optimizer.details
        return self._optimizer

    def micro_batch(self, number: int, count: int) -> AbstractContextManager[Any]:
        return self._optimizer.no_sync() if number < count else nullcontext()

    def flush(self) -> None:
        self._optimizer.flush()

    def settled(self) -> bool:
        return self._optimizer.is_planned

    def varying_bytes(self) -> int:
        return self._optimizer.row_bytes

    def stop(self) -> bool:
        self._optimizer.close()
        return True


class DensePriority(Priority):
    """P3 (Jayarajan et al., 2019): sends gradients in slices, first for the layer that is needed next."""

    rows = False


class Layerwise(DensePriority):
    """Sends whole layers in the order that backward finishes them, like P3's parameter-server baseline."""

    by_need = False
