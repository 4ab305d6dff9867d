"""Chooses the size and the order of gradient slices. Slices are numbered in the order they are needed."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from ...protocol import LinkSpeed

_SLICES_IN_FLIGHT = 4
# On a CPU, Gloo's threads wait for a core that is computing. One slice must fill the link meanwhile.
_MIN_CPU_SLICE_SECONDS = 0.01
_MIN_SLICE_BYTES, _MAX_SLICE_BYTES = 200_000, 2**26


def choose_slice_bytes(gradient_bytes: int, link: LinkSpeed, on_cpu: bool) -> int:
    """Return a slice size that balances two costs.

    Each slice costs one latency, and an urgent slice must wait for those that are in flight.
    """
    slice_bytes = math.sqrt(gradient_bytes * link.latency_seconds * link.bytes_per_second / _SLICES_IN_FLIGHT)
    if on_cpu:
        slice_bytes = max(slice_bytes, _MIN_CPU_SLICE_SECONDS * link.bytes_per_second)
    return int(min(max(slice_bytes, _MIN_SLICE_BYTES), _MAX_SLICE_BYTES))


def few_messages(
    ready_seconds: Sequence[float], sending_seconds: Sequence[float], delay: float
) -> list[range]:
    """Group gradients, given in the order of their readiness, into the fewest messages that end in time.

    That is at most `delay` seconds later than if each gradient were sent as soon as it is ready.
    """
    deadline = 0.0
    for ready, sending in zip(ready_seconds, sending_seconds):
        deadline = max(deadline, ready) + sending
    deadline += delay
    runs: list[range] = []
    for index in reversed(range(len(ready_seconds))):
        deadline -= sending_seconds[index]
        if runs and deadline >= ready_seconds[runs[0][-1]]:
            runs[0] = range(index, runs[0].stop)
        else:
            runs.insert(0, range(index, index + 1))
    return runs


def pack(sizes: Sequence[int], max_size: float, before: int = 0) -> list[range]:
    """Group neighbours into ranges whose total size is at most `max_size`. A larger item stands alone.

    The first layers are needed as soon as they are ready, so their messages must be short. A range is
    therefore no larger than a small slice, or than all that precedes it, of which `before` is not in `sizes`.
    """
    runs: list[range] = []
    total = 0
    for index, size in enumerate(sizes):
        if runs and total + size <= min(max_size, max(_MIN_SLICE_BYTES, before)):
            runs[-1], total = range(runs[-1].start, index + 1), total + size
        else:
            runs.append(range(index, index + 1))
            before, total = before + total, size
    return runs


def by_readiness(ready_seconds: Sequence[float]) -> list[int]:
    """Return the slices in the order in which backward finishes them."""
    return sorted(range(len(ready_seconds)), key=lambda piece: (ready_seconds[piece], -piece))


def by_need(ready_seconds: Sequence[float], sending_seconds: Sequence[float]) -> list[int]:
    """Return the order of the slices if the link, whenever it is free, sends the most urgent ready one.

    Fixing this order beforehand keeps the collectives of all ranks in the same order, as NCCL requires.
    """
    coming = by_readiness(ready_seconds)[::-1]
    waiting: list[int] = []
    order, now = [], 0.0
    while coming or waiting:
        if not waiting:
            now = max(now, ready_seconds[coming[-1]])
        while coming and ready_seconds[coming[-1]] <= now:
            heapq.heappush(waiting, coming.pop())
        order.append(heapq.heappop(waiting))
        now += sending_seconds[order[-1]]
    return order
