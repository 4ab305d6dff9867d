"""Measures the link between ranks with bare all-reduces."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from ...protocol import LinkSpeed
from .devices import Clock

_LEAST_MESSAGE_BYTES = 2**17
_MOST_MESSAGE_BYTES = {"cpu": 2**25}
_ENOUGH_SECONDS = 0.06
_REPEATS, _LATENCY_REPEATS = 3, 9


def measure_link(device: torch.device, most_bytes: int, group: Any = None) -> LinkSpeed:
    """The same on all ranks. Messages grow to `most_bytes`, or until one takes long enough to time."""
    clock, ranks = Clock(device), dist.get_world_size(group)

    def times(message_bytes: int, repeats: int) -> list[float]:
        message, seconds = torch.zeros(message_bytes // 4, device=device), []
        for _ in range(repeats):
            start = time.perf_counter()
            dist.all_reduce(message, group=group)
            clock.synchronize()
            seconds.append(time.perf_counter() - start)
        agreed = torch.tensor(seconds, device=device)
        dist.all_reduce(agreed, group=group)
        return [total / ranks for total in agreed.tolist()]

    latency = min(times(4, _LATENCY_REPEATS))
    size, most = _LEAST_MESSAGE_BYTES, min(most_bytes, _MOST_MESSAGE_BYTES.get(device.type, 2**28))
    while size < most and times(size, 1)[0] < _ENOUGH_SECONDS:
        size = min(2 * size, most)
    # The first uses up whatever burst the link allows after a rest.
    seconds = statistics.median(times(size, 1 + _REPEATS)[1:])
    return LinkSpeed(max(1, 2 * (ranks - 1)) / ranks * size / seconds, latency)
