"""Brings a workload's batches to the device."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ...data.images import Counts, Images
from ...loop import RESIDENT_BATCHES, RestingFeed
from ...protocol import BadInputError
from ...workload import Workload
from . import devices


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return function(torch.from_numpy(value))
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, member) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        members = [map_tensors(function, member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return value


def _resident(workload: Workload, batches: list[Any]) -> RestingFeed:
    placed = (map_tensors(lambda tensor: tensor.to(workload.device), batch) for batch in batches)
    return RestingFeed([workload.prepare(batch) for batch in placed])


class StreamedFeed:
    """Batches that arrive on the host as the steps go.

    On an accelerator each is pinned and copied on a stream of its own, beside the step before it. The
    wait is then the gap that this leaves in the device's work, not the time that the host blocked.
    """

    def __init__(self, workload: Workload, source: Iterable[Any]) -> None:
        self.source = source
        self._workload = workload
        self._device = workload.device
        self._clock = devices.Clock(self._device)
        self._stream = devices.module(self._device).Stream() if devices.has_streams(self._device) else None
        self._waits: list[tuple[Any, Any]] = []
        self._copies: list[tuple[Any, Any]] = []
        self._copy_seconds = 0.0
        self._reader = iter(source)
        self.batches: Iterator[Any] = self._generate()

    def _read(self) -> Any:
        for _ in range(2):
            for batch in self._reader:
                return batch
            self._reader = iter(self.source)
        raise BadInputError("the workload's batches() ran out; a generator must go on for ever")

    def _copy(self, batch: Any) -> Any:
        if self._stream is None:
            start = time.perf_counter()
            batch = map_tensors(lambda tensor: tensor.to(self._device), batch)
            self._copy_seconds += time.perf_counter() - start
            return batch
        module = devices.module(self._device)
        computing = module.current_stream()

        def copy(tensor: Tensor) -> Tensor:
            if tensor.device.type != "cpu":
                return tensor
            copied = tensor.pin_memory().to(self._device, non_blocking=True)
            copied.record_stream(computing)
            return copied

        with module.stream(self._stream):
            start = self._clock.mark()
            batch = map_tensors(copy, batch)
            self._copies.append((start, self._clock.mark()))
        computing.wait_stream(self._stream)
        return batch

    def _generate(self) -> Iterator[Any]:
        while True:
            asked = self._clock.mark()
            batch = self._copy(self._read())
            self._waits.append((asked, self._clock.mark()))
            yield self._workload.prepare(batch)

    def settle(self) -> None:
        if settle := getattr(self._reader, "settle", None):
            asked = self._clock.mark()
            settle()
            self._waits.append((asked, self._clock.mark()))

    def take_wait_seconds(self) -> float:
        waits, self._waits = self._waits, []
        return sum(self._clock.seconds_between(asked, got) for asked, got in waits)

    def counts(self) -> Counts:
        copies, self._copies = self._copies, []
        self._copy_seconds += sum(self._clock.seconds_between(*marks) for marks in copies)
        return (
            {**self.source.counts(), "copying": self._copy_seconds} if isinstance(self.source, Images) else {}
        )


def open_feed(workload: Workload, resident: bool = False) -> RestingFeed | StreamedFeed:
    source = workload.batches()
    if isinstance(source, list) and source:
        return _resident(workload, source)
    if isinstance(source, (list, tuple, dict, Tensor)) or not isinstance(source, Iterable):
        raise BadInputError("the workload's batches() must return a list of batches, or yield them")
    if not resident:
        return StreamedFeed(workload, source)
    stream = iter(source)
    batches = list(itertools.islice(stream, RESIDENT_BATCHES * workload.period))
    getattr(stream, "settle", list)()  # it must take no more time from the steps
    return _resident(workload, batches)
