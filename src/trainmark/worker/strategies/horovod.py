"""The Horovod strategies, for a stack that has Horovod installed."""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from ..protocol import UnsupportedError
from .base import Strategy, make_contiguous
from .horovod_init import horovod
from .known_optimizers import DEFINED_BY_GROUPS, require_one_of


class Horovod(Strategy):
    """Averages gradients with Horovod's DistributedOptimizer."""

    compresses: ClassVar[bool] = False
    operation: ClassVar[str] = "Average"

    def wrap(self, module: nn.Module) -> nn.Module:
        if make_contiguous(module):
            self.details["channels_last"] = False
        horovod().broadcast_parameters(module.state_dict(), root_rank=0)
        return module

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        require_one_of(DEFINED_BY_GROUPS, optimizer, "Horovod makes the optimizer again from its groups")
        hvd = horovod()
        self._optimizer: Any = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=[
                (name, weight) for name, weight in self.part.module.named_parameters() if weight.requires_grad
            ],
            compression=hvd.Compression.fp16 if self.compresses else hvd.Compression.none,
            op=getattr(hvd, self.operation),
        )
        # Adasum combines the ranks' updates inside its step, where the others combine gradients before it.
        self._exchanges_first = self.operation == "Average"
        self._contexts = contextlib.ExitStack()
        if self._exchanges_first:
            self._contexts.enter_context(self._optimizer.skip_synchronize())
        elif self.scaler or self.part.clip_norm or self.part.clip_value:
            raise UnsupportedError("Adasum updates during backward, too early for clipping or loss scaling")
        return self._optimizer  # type: ignore[no-any-return]

    def micro_batch(self, number: int, count: int) -> contextlib.AbstractContextManager[Any]:
        if number == 1:
            self._optimizer.set_backward_passes_per_step(count)
        return contextlib.nullcontext()

    def exchange(self, weights: list[Tensor]) -> None:
        if self._exchanges_first:
            self._optimizer.synchronize()

    def unseen_bytes(self, weights: list[Tensor]) -> int:
        return sum(weight.numel() * (2 if self.compresses else weight.element_size()) for weight in weights)

    def stop(self) -> bool:
        self._optimizer.set_backward_passes_per_step(2**62)  # its hooks then only count
        return True


class CompressedHorovod(Horovod):
    """Horovod with gradients sent as fp16."""

    compresses = True


class Adasum(Horovod):
    """Combines the ranks' updates with Horovod's Adasum instead of averaging their gradients."""

    operation = "Adasum"


class CompressedAdasum(Adasum):
    """Adasum with updates sent as fp16."""

    compresses = True
