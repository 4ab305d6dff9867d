"""Counts the arithmetic, the backward passes and the communication of some of a script's steps."""

from __future__ import annotations

import collections
from typing import Any

import torch

from ..frameworks.pytorch import devices
from ..frameworks.pytorch.measure import traffic
from ..frameworks.pytorch.measure.flop_counter import FlopCounter
from ..protocol import FlopCounts


def stop_compiling() -> None:
    """Make compiled code run eagerly from now on, since a compiled graph hides its operators."""
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        torch._dynamo.reset()
        torch._dynamo.config.disable = True


class StepWatch(FlopCounter):
    """A `FlopCounter` that is started in one optimizer step and stopped in a later one."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.sent_by_collective: dict[str, float] = collections.defaultdict(float)
        self.backward_passes = 0
        self._is_in_backward = False
        self._backward = torch.autograd.backward

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):  # such as flex attention, whose work cannot be counted
            return func(*args, **(kwargs or {}))
        out, name = super().__torch_dispatch__(func, types, args, kwargs), func.overloadpacket.__name__
        if out is not NotImplemented and (sent := traffic.sent_bytes(func.namespace, name, args)):
            self.sent_by_collective[name.strip("_")] += sent
        return out

    def _counted_backward(self, *arguments: Any, **options: Any) -> None:
        is_nested, self._is_in_backward = self._is_in_backward, True  # as in activation checkpointing
        self.backward_passes += not is_nested
        try:
            self._backward(*arguments, **options)
        finally:
            self._is_in_backward = is_nested

    def start(self) -> None:
        torch.autograd.backward = self._counted_backward
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        torch.autograd.backward = self._backward

    @property
    def flops(self) -> int:
        return sum(self.by_precision.values())

    def counts(self, steps: int, items_per_step: int) -> FlopCounts:
        """Return the record of the `steps` steps that it has watched."""
        device_ids = {str(self._device): devices.identify(self._device).id}
        return FlopCounts(
            dict(self.by_precision),
            {device_ids.get(name, name): flops for name, flops in self.by_device.items()},
            devices.fp32_modes(self._device),
            sent_bytes=self.sent_bytes / steps,
            items=steps * items_per_step,
            recomputed_flops=self.recomputed_flops,
            operators=self.operators / steps,
            products=self.products / steps,
            reads_device=self.reads_device,
        )
