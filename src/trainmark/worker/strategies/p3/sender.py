"""Starts each slice's all-reduce as soon as backward has filled it and its turn has come."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .bucket import Bucket
from .planner import Plan


def open_lane(group: Any) -> Any:
    """Return the process group that sends the slices.

    On Gloo it is a new group, so that a script's collectives cannot come between the slices. It must be only
    one: the connections of several groups drift apart, and an urgent slice then arrives last. NCCL keeps its
    order anyway, and the ranks of a subgroup cannot make a group by themselves.
    """
    return dist.new_group() if group is None and dist.get_backend() == "gloo" else group


class Sender:
    """Sends the slices of all buckets in a plan's order, which is the same on every rank."""

    def __init__(self, plan: Plan, group: Any, lane: Any, has_pause: bool) -> None:
        """With `has_pause`, all ranks stop at one slice until `finish`, which can run a collective there."""
        self.plan, self._group, self._lane = plan, group, lane
        self._ranks = dist.get_world_size(group)
        self._pause = plan.first_after_backward if has_pause else len(plan.queue)
        self._sent, self._has_begun = 0, False
        self._unfilled: list[Bucket] = []  # though they have all their gradients

    def _send(self, until: int) -> None:
        while self._sent < until and self.plan.queue[self._sent][0].is_filled:
            bucket, index = self.plan.queue[self._sent]
            if bucket.slices[index].numel():
                bucket.sending.append(dist.all_reduce(bucket.slices[index], group=self._lane, async_op=True))
            self._sent += 1

    def _begin(self) -> None:
        """Agree on the rows before any slice is sent, and long before the tables' gradients are ready."""
        if self.plan.agreement and not self._has_begun:
            self.plan.agreement.start()
        self._has_begun = True

    def take_gradient(self, bucket: Bucket) -> None:
        """Note that backward has finished one of the bucket's weights, and send what is then ready.

        It never waits for another rank, which may run no backward pass in this step.
        """
        self._begin()
        bucket.awaited -= 1
        if not bucket.awaited:
            bucket.note_gradients()
            self._unfilled.append(bucket)
        for complete in [complete for complete in self._unfilled if complete.can_fill()]:
            self._unfilled.remove(complete)
            complete.fill(self._ranks)
            self._send(self._pause)

    def finish(self, flag: Tensor | None = None) -> None:
        """Start all remaining all-reduces. `flag` is summed over the ranks before the most urgent slices."""
        self._begin()
        for bucket in self.plan.buckets:
            if bucket.awaited:
                bucket.note_gradients()
            if not bucket.is_filled:
                bucket.fill(self._ranks)
        self._send(self._pause)
        work = None if flag is None else dist.all_reduce(flag, group=self._group, async_op=True)
        self._send(len(self.plan.queue))
        if work:
            work.wait()
        self._sent, self._has_begun, self._unfilled = 0, False, []
        for bucket in self.plan.buckets:
            bucket.end_backward()
