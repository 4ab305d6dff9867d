"""Reads the weights and the gradients that a script's optimizer holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..frameworks.pytorch.tensors import bit_sums, local_shard
from ..protocol import Gradients
from ..strategies.base import WeightSummary


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the ordinary tensors that hold this rank's values of a sharded, quantised or complex one."""
    tensor = local_shard(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(tensor, name))
    elif tensor.is_sparse:
        yield tensor._values()
    else:
        yield torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _is_finite(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 or bool(tensor.isfinite().all())


def summarise(optimizer: Any) -> WeightSummary:
    """Return the checksum of this rank's weights. It takes no collective, and waits for the device."""
    weights = weights_of(optimizer)
    tensors = [tensor for weight in weights for tensor in _plain_tensors(weight)]
    sums = [int(bit_sums([tensor])) for tensor in tensors]  # one by one, as they may be on several devices
    return WeightSummary.of(sums, weights, all(map(_is_finite, tensors)))


def is_sharded(optimizer: Any) -> bool:
    """Return whether some weight is a DTensor of which this rank holds only a part."""
    return any(local_shard(weight).numel() < weight.numel() for weight in weights_of(optimizer))


class GradientNotes:
    """Which of an optimizer's weights had a gradient, and which one other than zero, in the watched steps."""

    def __init__(self) -> None:
        self._trainable: dict[int, int] = {}  # the size of each weight, by its position
        self._reached: set[int] = set()
        self._trained: set[int] = set()

    def look(self, optimizer: Any) -> None:
        with _disable_current_modes():  # these operators are not the step's
            for position, weight in enumerate(weights_of(optimizer)):
                if weight.requires_grad or weight.grad is not None:
                    self._trainable[position] = weight.numel()
                if weight.grad is not None and position not in self._trained:
                    self._reached.add(position)
                    if any(tensor.any() for tensor in _plain_tensors(weight.grad)):
                        self._trained.add(position)

    def evidence(self) -> Gradients:
        """Return the counts. A script cannot declare its unused weights, so it may have any."""
        trainable, reached, trained = (
            sum(self._trainable[position] for position in positions)
            for positions in (self._trainable, self._reached, self._trained)
        )
        return Gradients(trainable, reached, trained, unreached=[], declares_unused=True)
