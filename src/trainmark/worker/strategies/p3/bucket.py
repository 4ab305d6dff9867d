"""Weights that are exchanged through one buffer and updated together."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from .rows import RowAgreement, Table, nonzero_rows

_ALIGNMENT = 16  # elements; fused optimizers are slower on gradients that are not aligned
_STRAY_GRADIENT = (
    "an embedding has a gradient in rows that no rank looked up, which it had not in the first steps; "
    "use the strategy priority-dense, or give priority() rows=False"
)


class Bucket:
    """The flat gradient buffer of some weights, cut into slices for all-reduce."""

    def __init__(self, weights: list[Tensor], slice_bytes: float, share: float = 1.0) -> None:
        """`share` is the part of the buffer that a step is expected to send."""
        self.weights = weights
        lengths = (math.ceil(weight.numel() / _ALIGNMENT) * _ALIGNMENT for weight in weights)
        *starts, end = itertools.accumulate(lengths, initial=0)
        self.buffer = weights[0].new_zeros(end + len(weights))
        self._means = [
            self.buffer.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride(), start)
            for weight, start in zip(weights, starts)
        ]
        self._users = self.buffer[end:]  # for each weight, the ranks that had a gradient for it
        self.expected_bytes = share * self.buffer.nbytes
        self.slices = self.buffer.tensor_split(max(1, round(self.expected_bytes / slice_bytes)))
        self.awaited = len(weights)  # gradients that backward has yet to give
        self.is_filled = False
        self.sending: list[Any] = []
        self.is_due = False  # a step has been taken, but is not yet applied to these weights
        self._noted: list[tuple[Tensor | None, int]] = []
        self._had_all_gradients = True

    def can_fill(self) -> bool:
        """Return whether `fill` would not wait for another rank."""
        return True

    def note_gradients(self) -> None:
        """Note that no more gradients will come, and what they are now."""
        self.awaited = 0
        self._noted = [
            (tensor.grad, 0 if tensor.grad is None else tensor.grad._version) for tensor in self.weights
        ]

    @torch.no_grad()
    def fill(self, ranks: int) -> None:
        """Copy this rank's gradients into the buffer, divided by the number of ranks."""
        self.is_filled = True
        self._users.fill_(1)
        for index, (weight, mean) in enumerate(zip(self.weights, self._means)):
            if weight.grad is None:
                mean.zero_()
                self._users[index] = 0
            else:
                torch.mul(
                    weight.grad.to_dense() if weight.grad.is_sparse else weight.grad, 1 / ranks, out=mean
                )

    def was_altered(self) -> bool:
        """Return whether a gradient has changed since backward gave it."""
        return any(
            weight.grad is not noted or (noted is not None and noted._version != version)
            for weight, (noted, version) in zip(self.weights, self._noted)
        )

    def end_backward(self) -> None:
        """Get ready for the next backward pass."""
        self._had_all_gradients = all(noted is not None for noted, _ in self._noted)
        self._noted, self.awaited, self.is_filled = [], len(self.weights), False

    def _wait(self) -> None:
        for work in self.sending:
            work.wait()
        self.sending, self.is_due = [], False

    def receive(self) -> list[tuple[Tensor, Tensor]]:
        """Wait for the all-reduces, and return each weight that some rank used, with its mean gradient."""
        self._wait()
        pairs = zip(self.weights, self._means)
        return list(pairs if self._had_all_gradients else itertools.compress(pairs, self._users.tolist()))


class RowBucket(Bucket):
    """The bucket of one embedding table, which sends only the rows that some rank looked up."""

    def __init__(self, table: Table, agreement: RowAgreement, slice_bytes: float, share: float) -> None:
        super().__init__([table.weight], slice_bytes, share)
        self._table, self._agreement = table, agreement
        self._rows: Tensor | None = None  # of the message, unless that is the whole buffer
        self._message = self.buffer
        self.reduced_bytes = 0  # in all steps so far

    def can_fill(self) -> bool:
        return self._agreement.is_reached()

    @torch.no_grad()
    def fill(self, ranks: int) -> None:
        self._rows = self._agreement.rows(self._table)
        if self._rows is None:
            super().fill(ranks)
            self._message = self.buffer
        else:
            self.is_filled = True
            self._message = self._pack(self._rows, ranks)
        self.slices = self._message.tensor_split(len(self.slices))
        self.reduced_bytes += self._message.nbytes

    def _pack(self, rows: Tensor, ranks: int) -> Tensor:
        """Return a message of these rows of the gradient, and then a 1 if this rank has a gradient."""
        gradient, width = self._table.gradient(), self._table.weight.shape[1]
        if gradient is None:
            return self.buffer.new_zeros(len(rows) * width + 1)
        torch._assert_async(~nonzero_rows(gradient).index_fill_(0, rows, False).any(), _STRAY_GRADIENT)
        message = self.buffer.new_ones(len(rows) * width + 1)
        torch.index_select(gradient, 0, rows, out=message[:-1].view(-1, width)).mul_(1 / ranks)
        return message

    @torch.no_grad()
    def _wait(self) -> None:
        super()._wait()
        if self._rows is not None:
            [mean] = self._means
            mean.zero_().index_copy_(0, self._rows, self._message[:-1].view(-1, mean.shape[1]))
            self._users.copy_(self._message[-1:])
