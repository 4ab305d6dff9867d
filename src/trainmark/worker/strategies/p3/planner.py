"""Watches the first steps, and decides which gradients share a message and in what order they are sent."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...frameworks.pytorch.measure.link import measure_link
from ...frameworks.pytorch.streams import Clock
from ...protocol import MEGABYTE
from ...trial.link import all_reduce_bytes
from . import schedule
from .bucket import Bucket, RowBucket
from .forward_order import ForwardOrder
from .rows import RowAgreement, Table, find_tables

_TIMED_STEPS = 3
# What one more message must save to be worth its work, such as agreeing on rows and gathering them.
_CPU_MESSAGE_SECONDS, _ACCELERATOR_MESSAGE_SECONDS = 0.004, 0.0005
_MAX_HIDDEN_SHARE = 0.5  # of backward; if sending takes no longer, the link is not the limit
_LINK_MARGIN = 2  # few messages are planned as if the link were this many times slower


def _bytes(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def _kind(weight: Tensor, tables: dict[Tensor, Table]) -> object:
    """Return a key that is equal for weights that can share a bucket."""
    return tables.get(weight) or weight.dtype


@dataclass(frozen=True)
class Plan:
    """The messages of a step. It is the same on every rank."""

    buckets: list[Bucket]
    queue: list[tuple[Bucket, int]]  # each bucket with the number of a slice, in the order of sending
    first_after_backward: int  # the place in the queue of the first slice that must wait for all of backward
    defers_updates: bool  # to each layer's next use; otherwise one update follows the last message
    agreement: RowAgreement | None


class Planner:
    """Gives a first plan after one forward pass, and the final one after some timed steps."""

    def __init__(
        self,
        model: nn.Module,
        weights: list[Tensor],
        *,
        by_need: bool,
        rows: bool,
        slice_megabytes: float | None,
        group: Any,
        lane: Any,
    ) -> None:
        """`lane` is the process group in which the ranks agree on the rows in each step."""
        self._model, self._weights, self._group, self._lane = model, weights, group, lane
        self._device, self._ranks = weights[0].device, dist.get_world_size(group)
        self._link, self._slice_bytes, self._may_merge = None, math.inf, by_need and not slice_megabytes
        self._message_seconds = _CPU_MESSAGE_SECONDS if weights[0].is_cpu else _ACCELERATOR_MESSAGE_SECONDS
        self.details: dict[str, Any] = {}
        self._shares: dict[Table, list[float]] = {}  # of its rows, in each step so far
        if by_need:
            self._link = measure_link(self._device, _bytes(weights), group)
            chosen = schedule.choose_slice_bytes(_bytes(weights), self._link, weights[0].is_cpu)
            self._slice_bytes = max(1024, slice_megabytes * MEGABYTE) if slice_megabytes else chosen
            self.details.update(slice_bytes=int(self._slice_bytes), link=vars(self._link))
            self._min_saved_bytes = min(
                self._slice_bytes, self._message_seconds * self._link.bytes_per_second
            )
            if rows and (group is None or weights[0].is_cpu):  # a subgroup cannot make a group for its hosts
                self._shares = {table: [] for table in find_tables(model, weights, self._min_saved_bytes)}
        self.forward_order = ForwardOrder(model, weights)
        self._layers: list[list[Tensor]] = []
        self._clock = Clock(self._device)
        self._marks: dict[Tensor, Any] = {}
        self._timings: list[list[float]] = []
        self.is_final = False

    def _find_layers(self) -> list[list[Tensor]]:
        """Return the weights grouped by module, in the order of their earliest use on any rank."""
        positions = dict(zip(self.forward_order.readers, itertools.count()))
        first = [positions.get(number, len(self._weights)) for number in range(len(self._weights))]
        agreed = torch.tensor(first, device=self._device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN, self._group)
        owners = {
            id(parameter): module
            for module in self._model.modules()
            for parameter in module.parameters(recurse=False)
        }
        layers: dict[Any, list[Tensor]] = {}
        for _, weight in sorted(zip(agreed.tolist(), self._weights), key=lambda pair: pair[0]):
            layers.setdefault((owners.get(id(weight)), weight.dtype), []).append(weight)
        return list(layers.values())

    def first_plan(self) -> Plan:
        """Return a plan that takes backward to be the forward pass in reverse, and sends whole tables."""
        self.forward_order.close()
        self._layers = self._find_layers()
        ready = {weight: float(-place) for place, weight in enumerate(itertools.chain(*self._layers))}
        return self._plan(self._neighbours({}), {}, ready, is_timed=False)

    def note_gradient(self, weight: Tensor) -> None:
        if not self.is_final:
            self._marks[weight] = self._clock.mark()
            for table in self._shares:
                table.lookups()  # as the final plan will, at the first gradient

    def end_backward(self, had_step: bool) -> None:
        """Call this when all slices of a backward pass are under way."""
        if had_step and not self.is_final:
            self._learn_from_step()
        self._marks = {}
        for table in self._shares:
            table.end_backward(had_step)

    @property
    def can_make_final_plan(self) -> bool:
        return not self.is_final and len(self._timings) > _TIMED_STEPS

    def _learn_from_step(self) -> None:
        marks, end = self._marks, self._clock.mark()
        self._clock.synchronize()
        first = next(iter(marks.values()), end)
        self._timings.append(
            [self._clock.seconds_between(first, marks.get(weight, end)) for weight in self._weights]
        )
        for table, shares in list(self._shares.items()):
            if (share := table.survey(self._group)) is None:
                self._drop(table)
            else:
                shares.append(share)

    def _drop(self, table: Table) -> None:
        table.close()
        del self._shares[table]

    def final_plan(self) -> Plan:
        medians = [statistics.median(times) for times in zip(*self._timings[1:])]  # the first is not typical
        slowest = torch.tensor(medians, device=self._device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, self._group)
        ready = dict(zip(self._weights, slowest.tolist()))
        for table, shares in list(self._shares.items()):
            if (1 - statistics.fmean(shares)) * table.weight.nbytes <= self._min_saved_bytes:
                self._drop(table)
        tables = {table.weight: table for table in self._shares}
        self.is_final = True
        sending = {weight: self._sending_seconds(weight.nbytes) for weight in self._weights}
        for weight, table in tables.items():
            sending[weight] *= statistics.fmean(self._shares[table])
        if self._may_merge and sum(sending.values()) < _MAX_HIDDEN_SHARE * max(ready.values()):
            self._slice_bytes = math.inf
            return self._plan(self._merged(tables, ready, sending), tables, ready, defers_updates=False)
        return self._plan(self._neighbours(tables), tables, ready)

    def _sending_seconds(self, size: float) -> float:
        return all_reduce_bytes(size, self._ranks) / self._link.bytes_per_second if self._link else 0.0

    def _neighbours(self, tables: dict[Tensor, Table]) -> list[list[Tensor]]:
        """Group small neighbouring layers, in the order in which the forward pass needs them."""
        groups: list[list[Tensor]] = []
        for _, alike in itertools.groupby(self._layers, lambda layer: _kind(layer[0], tables)):
            layers, before = list(alike), _bytes(itertools.chain(*groups))
            for run in schedule.pack([*map(_bytes, layers)], self._slice_bytes if self._link else 0, before):
                groups.append([weight for index in run for weight in layers[index]])
        return groups

    def _merged(
        self, tables: dict[Tensor, Table], ready: dict[Tensor, float], sending: dict[Tensor, float]
    ) -> list[list[Tensor]]:
        """Group the weights into as few messages as backward can hide, the last one first."""
        weights = sorted(self._weights, key=ready.__getitem__)
        groups: dict[Any, list[Tensor]] = {}
        for run in schedule.few_messages(
            [ready[weight] for weight in weights],
            [_LINK_MARGIN * sending[weight] for weight in weights],
            self._message_seconds,
        ):
            for weight in weights[run.start : run.stop]:
                groups.setdefault((run, _kind(weight, tables)), []).append(weight)
        return list(groups.values())[::-1]

    def _plan(
        self,
        groups: list[list[Tensor]],
        tables: dict[Tensor, Table],
        ready_seconds: dict[Tensor, float],
        *,
        is_timed: bool = True,
        defers_updates: bool = True,
    ) -> Plan:
        agreement = RowAgreement([*tables.values()], self._lane) if tables else None
        buckets = [
            RowBucket(table, agreement, self._slice_bytes, statistics.fmean(self._shares[table]))
            if agreement and (table := tables.get(weights[0]))
            else Bucket(weights, self._slice_bytes)
            for weights in groups
        ]
        slices = [(bucket, index) for bucket in buckets for index in range(len(bucket.slices))]
        ready = [max(map(ready_seconds.__getitem__, bucket.weights)) for bucket, _ in slices]
        if self._link and is_timed and defers_updates:
            sizes = [bucket.expected_bytes / len(bucket.slices) for bucket, _ in slices]
            order = schedule.by_need(ready, [*map(self._sending_seconds, sizes)])
        else:
            order = schedule.by_readiness(ready)
        names: dict[Tensor, str] = {weight: name for name, weight in self._model.named_parameters()}
        self.details.update(
            messages=len(slices),
            defers_updates=defers_updates,
            tables_by_rows={names[weight]: weight.nbytes for weight in tables},
        )
        first_after_backward = [ready[index] for index in order].index(max(ready))
        return Plan(
            buckets, [slices[index] for index in order], first_after_backward, defers_updates, agreement
        )

    def close(self) -> None:
        """Remove the hooks from the model."""
        self.forward_order.close()
        for table in self._shares:
            table.close()
