"""Adapts a framework's learner to the timed loop, and records the evidence that it trained."""

from __future__ import annotations

import contextlib
import hashlib
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ..protocol import PartEvidence
from ..trial import evidence
from .backend import Learner, Model


def _when_ready(array: Any) -> float:
    np.asarray(array)
    return time.perf_counter()


class GraphEngine:
    """Runs and times the steps of a `Learner`, as `TorchTrainer` does for PyTorch."""

    def __init__(self, model: Model, learner: Learner, is_asynchronous: bool) -> None:
        self._model, self._learner = model, learner
        self._losses: list[Any] = []
        self._applied: list[Any] = []
        self._untimed_updates, self._first_checksum = 0, ""
        self._losses_read = 0
        # Neither framework has events, so a thread notes when the device finishes a step.
        self._waiter = ThreadPoolExecutor(1) if is_asynchronous else None

    def step(self, batch: Sequence[Any], engine: Any = None) -> int:
        """Take one training step, and return the number of items in it."""
        outcome = self._learner.update(batch)
        self._losses.append(outcome.loss)
        if self._model.scales_loss:
            self._applied.append(outcome.is_applied)
        return self._model.network.items

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        if self._losses:
            _when_ready(self._losses[-1])

    def mark(self) -> Any:
        """Return a marker of the time at which the device finishes the steps queued so far."""
        if self._waiter and self._losses:
            return self._waiter.submit(_when_ready, self._losses[-1])
        return time.perf_counter()

    def last_loss(self) -> Any:
        """Return the array that is ready when the device has finished the steps queued so far."""
        return self._losses[-1]

    def time_of(self, mark: Any) -> float:
        """Return the `perf_counter` time of a mark, waiting for the device if necessary."""
        return float(mark.result() if isinstance(mark, Future) else mark)

    def seconds_between(self, first: Any, second: Any) -> float:
        return self.time_of(second) - self.time_of(first)

    def settled(self) -> bool:
        """Return whether the loss scaler, if there is one, applied the last two updates."""
        return not self._model.scales_loss or [bool(is_applied) for is_applied in self._applied[-2:]] == [
            True,
            True,
        ]

    def _trained(self) -> list[Any]:
        weights = self._learner.weights()
        return [np.asarray(weights[name]) for name in self._model.network.trained]

    def _checksum(self, weights: list[Any]) -> str:
        sums = [int(np.atleast_1d(weight).view(np.int32).sum(dtype=np.int64)) for weight in weights]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]

    def count_varying_bytes(self) -> int:
        return 0

    def count_updates(self) -> list[int]:
        return [len(self._losses)]

    def open_window(self) -> None:
        """Record the state at the start of the timed window, and lower the loss scale to leave headroom."""
        self._untimed_updates, self._first_checksum = len(self._losses), self._checksum(self._trained())
        if self._model.scales_loss:
            self._learner.divide_scale(evidence.SCALE_HEADROOM)

    def read_losses(self) -> None:
        """Move the recorded losses to the host, so that arrays do not pile up on the device."""
        for values in (self._losses, self._applied):
            values[self._losses_read :] = [float(np.asarray(value)) for value in values[self._losses_read :]]
        self._losses_read = len(self._losses)

    def recent_loss(self, updates: int) -> float | None:
        """Return the mean loss of the last `updates` updates."""
        return evidence.mean([float(np.asarray(loss)) for loss in self._losses[-updates:]])

    def evidence(self, counts_steps: bool, updates_in_slices: int | None) -> PartEvidence:
        """Return the losses, update counts and checksums from which the driver verifies training."""
        weights = self._trained()
        return evidence.describe_part(
            self._model.network.part,
            parameters=sum(weight.size for weight in weights),
            losses=[float(np.asarray(loss)) for loss in self._losses],
            untimed_updates=self._untimed_updates,
            skipped_updates=sum(
                not np.asarray(is_applied) for is_applied in self._applied[self._untimed_updates :]
            ),
            checksums=(self._first_checksum, self._checksum(weights)),
            weights_finite=all(np.isfinite(weight).all() for weight in weights),
            counts_steps=counts_steps,
            updates_in_slices=updates_in_slices,
        )


class WaiterClock:
    """The step clock of an asynchronous framework: a thread notes when each step's loss is ready.

    It is much cheaper than `GraphEngine.mark`, whose futures are too slow to make at every step.
    """

    def __init__(self, engine: GraphEngine) -> None:
        self._engine = engine
        self._losses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._times: queue.SimpleQueue[float | BaseException] = queue.SimpleQueue()
        threading.Thread(target=self._wait_for_losses, daemon=True).start()

    def _wait_for_losses(self) -> None:
        while True:
            try:
                self._times.put(_when_ready(self._losses.get()))
            except Exception as error:
                self._times.put(error)

    def reserve(self, marks: int) -> None:
        pass

    def mark(self) -> list[float]:
        """Return an empty slot, which `intervals` fills with the mark's time."""
        self._losses.put(self._engine.last_loss())
        return []

    def intervals(self, marks: list[list[float]]) -> list[float]:
        for slot in (slot for slot in marks if not slot):
            if isinstance(ready := self._times.get(), BaseException):
                raise ready
            slot.append(ready)
        return [second[0] - first[0] for first, second in zip(marks, marks[1:])]
