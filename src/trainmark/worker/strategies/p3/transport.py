"""How a slice comes to be summed over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Transport(Protocol):
    def start(self, number: int) -> Any:
        """Begin with this slice. It holds the sum after the result's `wait`."""


class AllReduces:
    def __init__(self, slices: Sequence[Tensor], groups: list[Any]) -> None:
        self._slices, self._groups, self._started = slices, groups, 0

    def start(self, number: int) -> Any:
        self._started += 1
        group = self._groups[self._started % len(self._groups)]
        return dist.all_reduce(self._slices[number], group=group, async_op=True)


class _Swap:
    def __init__(self, ours: Tensor, tag: int, group: Any) -> None:
        self._ours, self._theirs = ours, torch.empty_like(ours)
        self._other: dict[str, Any] = {"group": group, "tag": tag}
        self._peer = 1 - dist.get_rank()
        self._expect()

    def _expect(self) -> None:
        self._receiving: Any = dist.irecv(self._theirs, self._peer, **self._other)

    def start(self) -> _Swap:
        self._sending: Any = dist.isend(self._ours, self._peer, **self._other)
        return self

    def wait(self) -> None:
        self._sending.wait()
        self._receiving.wait()
        self._ours.add_(self._theirs)
        self._expect()


class Swaps:
    """Two ranks send each other the whole slice, which is as many bytes as a ring sends.

    The next step's receives are always posted, so the kernel sends with no handshake to wait for.
    """

    def __init__(self, slices: Sequence[Tensor], group: Any) -> None:
        self._swaps = [_Swap(piece, tag, group) for tag, piece in enumerate(slices)]

    def start(self, number: int) -> Any:
        return self._swaps[number].start()


def open_groups(group: Any, by_need: bool) -> list[Any]:
    """On Gloo, groups of its own, so that a script's collectives cannot come between its slices.

    A Gloo group has two all-reduces under way, and the link idles while both wait for a core to answer a
    handshake, so slices take turns on two. A subgroup's ranks cannot make a group by themselves.
    """
    if group is not None or dist.get_backend() != "gloo":
        return [group]
    return [dist.new_group() for _ in range(2 if by_need and dist.get_world_size() > 2 else 1)]


def choose_transport(slices: Sequence[Tensor], groups: list[Any], given: Any) -> Transport:
    can_swap = groups[0] is not given and dist.get_world_size() == 2 and slices[0].device.type == "cpu"
    return Swaps(slices, groups[0]) if can_swap else AllReduces(slices, groups)
