"""Brings a workload's batches to the device."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ...data import pagecache
from ...data.images import Counts, Images
from ...protocol import STAGES, BadInputError, Pipeline
from ...workload import Workload
from . import devices

_RESIDENT_PERIODS = 4


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return function(torch.from_numpy(value))
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, member) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        members = [_map_tensors(function, member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return value


class ResidentFeed:
    """Batches that live on the device, so there is nothing to wait for."""

    def __init__(self, workload: Workload, batches: list[Any]) -> None:
        placed = (_map_tensors(lambda tensor: tensor.to(workload.device), batch) for batch in batches)
        self.batches: Iterator[Any] = itertools.cycle([workload.prepare(batch) for batch in placed])

    def settle(self) -> None:
        pass

    def take_wait_seconds(self) -> float:
        return 0.0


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
            batch = _map_tensors(lambda tensor: tensor.to(self._device), batch)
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
            batch = _map_tensors(copy, batch)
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
        """Of a stream of images, when the device and the read-ahead are at rest."""
        copies, self._copies = self._copies, []
        self._copy_seconds += sum(self._clock.seconds_between(*marks) for marks in copies)
        return (
            {**self.source.counts(), "copying": self._copy_seconds} if isinstance(self.source, Images) else {}
        )

    def describe(self, before: Counts) -> Pipeline | None:
        images = self.source
        if not isinstance(images, Images):
            return None
        now = self.counts()
        since = {
            name: now.get(name, 0.0) - before.get(name, 0.0) for name in (*STAGES, "bytes", "storage_bytes")
        }
        seconds = {stage: since[stage] / (1 if stage == "copying" else images.threads) for stage in STAGES}
        is_counted = pagecache.counts_reads(
            images.source.prepared if images.source.format == "idx" else images.source.path
        )
        storage = int(since["storage_bytes"]) if is_counted else None
        return Pipeline(
            images.source.format,
            images.decoder,
            images.resizer,
            images.threads,
            seconds,
            int(since["bytes"]),
            storage,
        )


def open_feed(workload: Workload, resident: bool = False) -> ResidentFeed | StreamedFeed:
    source = workload.batches()
    if isinstance(source, list) and source:
        return ResidentFeed(workload, source)
    if isinstance(source, (list, tuple, dict, Tensor)) or not isinstance(source, Iterable):
        raise BadInputError("the workload's batches() must return a list of batches, or yield them")
    if not resident:
        return StreamedFeed(workload, source)
    stream = iter(source)
    batches = list(itertools.islice(stream, _RESIDENT_PERIODS * workload.period))
    getattr(stream, "settle", list)()  # it must take no more time from the steps
    return ResidentFeed(workload, batches)
