"""Expands a plan into cases."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainmark.errors import OptionError, UserError
from trainmark.plan import catalog, inference, params
from trainmark.plan.axes import AXES, WORK_AXES, param_axis, starting_with
from trainmark.plan.case_data import data_of, source_of
from trainmark.plan.cases import NOT_OURS, Axes, Case, Value, case_id, require_unique_ids
from trainmark.plan.catalog import Definition
from trainmark.plan.checkpoints import NO_SCRATCH, uses_scratch
from trainmark.plan.compared_files import with_baseline_files
from trainmark.plan.files.suite import Entry
from trainmark.plan.llm import layouts
from trainmark.plan.llm.layouts import Placed
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.strategies import DDP, UNSHAPED, StrategyChoice
from trainmark.plan.options.types import GENERATED, LARGEST, SYNTHETIC
from trainmark.plan.placement import Node
from trainmark.plan.scripts import settled
from trainmark.plan.selection import Selected, file_digest, twin_of
from trainmark.plan.unsupported import why_not_on_host, why_unsupported
from trainmark.worker.params import join_params
from trainmark.worker.protocol import Source, is_file_name

# The last axis changes fastest from one case to the next.
_CASE_ORDER = starting_with("batch", "precision", "data", "loader", "stack", "ranks", "link_rate")
# Any other value than the usual one departs from the suite. Communication does so only between ranks.
_DEPARTING_AXES = [name for name in WORK_AXES if name in AXES and name not in ("strategy", "link_rate")]


def _scaling_ranks(node: Node, device: str) -> list[int]:
    """Return the rank counts 1, 2, 4, ... up to the node's slots, or up to 2 on a CPU."""
    top = min(2, node.slots) if device == "cpu" else node.slots
    return [*(2**power for power in range((top - 1).bit_length())), top]


def _batch_of(chosen: dict[str, Any], plan: Plan) -> int:
    if not plan.global_batch:
        return int(chosen["batch"])
    if plan.global_batch % chosen["ranks"]:
        raise OptionError(
            "global_batch",
            f"--global-batch {plan.global_batch} cannot be split evenly over {chosen['ranks']} ranks. "
            "Choose a multiple of every rank count.",
        )
    return int(plan.global_batch // chosen["ranks"])


def _batches_of_command(workload: Selected, batches: list[int], plan: Plan, size: str) -> list[int]:
    if not (all(batches) or plan.global_batch):
        raise UserError(
            f"The suite gives {workload.name} no batch at the size {size}. Add one, or give --batch."
        )
    return batches


def _default_precision(entry: Entry, definition: Definition, native: Sequence[str]) -> str:
    preferred = entry.accelerator_precision or (None if entry.precision else definition.accelerator_precision)
    return preferred if preferred and preferred in native else entry.precision or definition.precision


class _WorkloadMatrix:
    """One workload's values on each axis."""

    def __init__(
        self,
        workload: Selected,
        plan: Plan,
        size: str,
        device: str,
        nodes: Sequence[Node],
        sources: Mapping[str, Source],
        param_values: Mapping[str, Sequence[str]],
    ) -> None:
        self._workload, self._plan, self._size, self._nodes = workload, plan, size, nodes
        definition, entry, trains = workload.definition, workload.entry, workload.definition.trains
        self._device, self._has_layout = device, layouts.has_layout(definition, plan)
        strategies = plan.strategy if trains and not self._has_layout else []
        self._strategies = {choice.name: choice for choice in strategies or [DDP]}
        links = plan.link_rate if AXES["link_rate"].applies(definition) else []
        self._links = {link.name: link.bits_per_second for link in links or [UNSHAPED]}
        is_shaped = any(self._links.values())
        slots = sum(node.slots for node in (nodes[:1] if is_shaped else nodes))
        self._sweeps = definition.takes_sweep and (plan.sweep or entry.sweep)
        if plan.synthetic:
            definition, name = catalog.synthetic(plan.synthetic.model), plan.synthetic.exchange
            self._strategies = {name: StrategyChoice(name, name)}
        self._definition = definition
        self._digests = {
            name: file_digest(strategy.definition)
            for name, strategy in self._strategies.items()
            if is_file_name(strategy.definition)
        }
        self._defaults: dict[str, Value] = {
            **{name: axis.default for name, axis in AXES.items()},
            "batch": entry.batch.get(
                size, (definition.sweep_batch if self._sweeps else definition.batch)[size]
            ),
            "precision": _default_precision(
                entry, definition, nodes[0].precisions if device != "cpu" else ()
            ),
            "data": entry.data.name if entry.data else GENERATED,
        }
        if entry.accelerator_tuning and device == "cuda" and trains:
            self._defaults["tuning"] = entry.accelerator_tuning
        if plan.synthetic:
            self._defaults["tuning"] = "plain"
        self._layers = None
        if model := definition.architecture:
            self._defaults["sequence"] = layouts.default_sequence(model, size)
            self._layers = layouts.cut_layers(workload.name, model, size, plan.layers)
        self._scales_ranks = definition.scales and not plan.ranks
        default_ranks = max(2, slots) if definition.joins_ranks else 1
        if uses_scratch(definition):  # all of the job's devices, even if that is one
            default_ranks = slots
        if self._has_layout:
            usable = nodes[:1] if plan.shapes_links else nodes
            default_ranks = layouts.default_ranks(definition, plan, usable, device)
        ranks = _scaling_ranks(nodes[0], device) if self._scales_ranks else plan.ranks or [default_ranks]
        ranks = [1] if definition.spans_devices else ranks
        default_batch = int(self._defaults["batch"])
        has_one_batch = plan.global_batch or self._sweeps
        smaller = [
            batch for batch in definition.smaller_batches if batch < default_batch and not has_one_batch
        ]
        batches = [batch for batch in plan.batch if definition.has_model or str(batch) != LARGEST]
        self._is_batched = not definition.program or definition.program.takes("batch")
        if definition.program and self._is_batched:
            batches = _batches_of_command(workload, batches or [default_batch], plan, size)
        self._own_batches = [default_batch, *reversed(smaller)]
        data = data_of(workload, plan, sources)
        self._source_names = {name: source_of(name, data, workload) for name in data}
        self._streamed = [
            name
            for name in data
            if definition.reads == "images" and self._source_names[name] and name != SYNTHETIC
        ]
        given: dict[str, Sequence[Value]] = {
            axis.name: plan.values_of(axis.name) if axis.applies(definition) else [] for axis in _CASE_ORDER
        }
        given.update(  # these depend on more than the plan and the workload's definition
            batch=(batches if self._is_batched else []) or self._own_batches,
            data=data,
            loader=given["loader"] if self._streamed else [],
            ranks=ranks,
            link_rate=list(self._links),
            strategy=list(self._strategies),
        )
        self._values = {axis: values or [self._defaults[axis]] for axis, values in given.items()}
        self._param_names = list(param_values)
        self._values |= {param_axis(name): values for name, values in param_values.items()}
        # The cases that a workload runs unasked are all in one score, so they share its weight.
        self._weight = entry.weight / (len(ranks) if self._scales_ranks else 1)
        self._weight /= 1 if batches else len(self._own_batches)
        takes_copies = ranks == [1] and not (self._scales_ranks or definition.spans_devices)
        takes_copies &= not uses_scratch(definition)
        fills_host = takes_copies and device != "cpu" and not (plan.tests_accuracy or self._has_layout)
        fills_host &= not (definition.program and definition.program.loads_a_server)
        self._default_copies = nodes[0].slots if fills_host else 1
        self._copies = plan.copies if takes_copies and plan.copies else self._default_copies
        self._widest = max([self._copies, *(count for count in ranks if count <= slots)])
        if definition.spans_devices:
            self._widest = nodes[0].slots
        self._on_one_host = self._scales_ranks or ranks == [1] or plan.each_host or is_shaped

    def cases(self) -> Iterator[Case]:
        combinations = [
            dict(zip(self._values, combination, strict=True))
            for combination in itertools.product(*self._values.values())
        ]
        if not self._has_layout:
            return map(self._case, combinations)
        nodes = self._nodes[:1] if self._on_one_host else self._nodes
        placed = layouts.lay_out(self._workload, self._plan, self._size, self._device, nodes, combinations)
        return map(self._case, combinations, placed)

    def _departs_in_batch(self, batch: int) -> bool:
        """Return whether a case departs from the suite's batch. One of several stands for all if chosen."""
        if self._definition.architecture and self._size not in self._workload.entry.batch:
            return False  # it is a part of the layout, which is the runner's choice
        is_chosen_from_several = len(self._own_batches) > 1 and bool(self._plan.batch)
        return batch not in self._own_batches or is_chosen_from_several

    def _case(self, chosen: dict[str, Any], placed: Placed | None = None) -> Case:
        workload, plan = self._workload, self._plan
        varied = {axis: value for axis, value in chosen.items() if len(self._values[axis]) > 1}
        own_params = {name: chosen.pop(param_axis(name)) for name in self._param_names}
        is_largest = chosen["batch"] == LARGEST
        chosen["batch"] = (
            self._defaults["batch"] if is_largest else chosen["batch"]
        )  # where the search begins
        if placed:
            chosen.update(placed.axes)
        elif self._is_batched:
            chosen["batch"] = _batch_of(chosen, plan)
        axes = Axes(
            largest_batch=is_largest,
            size=self._size,
            copies=self._copies,
            global_batch=plan.global_batch if self._is_batched else None,
            host=self._nodes[0].name if plan.each_host else None,
            cold=plan.cold and chosen["data"] in self._streamed,
            forward_only=plan.forward_only and self._definition.takes_forward_only,
            layers=self._layers,
            sweep=self._sweeps,
            params=join_params(own_params),
            **chosen,
        )
        takes_micro_batch = self._definition.trains and not placed
        if plan.micro_batch and takes_micro_batch and (is_largest or plan.micro_batch < axes.batch):
            axes = dataclasses.replace(axes, micro_batch=plan.micro_batch)
        strategy = self._strategies[axes.strategy]
        link = self._links[axes.link_rate] if axes.ranks > 1 else None
        departures = {
            **{axis: getattr(axes, axis) != self._defaults[axis] for axis in _DEPARTING_AXES},
            "batch": self._departs_in_batch(axes.batch),
            "ranks": self._definition.scales and plan.ranks,
            "copies": axes.copies != self._default_copies,
            "strategy": axes.ranks > 1 and strategy.definition != DDP.definition,
            "largest_batch": is_largest,
            "micro_batch": axes.micro_batch and self._definition.splits != "exactly",
            "cold": axes.cold,
            "resizer": "framework" in varied and axes.data in self._streamed,
            "link_rate": link,
            "epochs": plan.tests_accuracy,
            "layers": axes.layers,
            "sweep": axes.sweep != workload.entry.sweep,
            "params": any([value] != workload.entry.param.get(name) for name, value in own_params.items()),
        }
        if not self._definition.architecture:
            departures.update(shard=axes.shard, tp=axes.tp > 1, recompute=axes.recompute not in ("", "none"))
        unsupported = why_unsupported(axes, self._definition, strategy)
        if plan.each_host or self._definition.spans_devices:
            unsupported = unsupported or why_not_on_host(self._definition, self._nodes[0], self._device)
        if uses_scratch(self._definition) and not plan.scratch:
            unsupported = NO_SCRATCH
        too_large = placed.too_large if placed and not unsupported else None
        if not (unsupported or placed):
            too_large = inference.why_too_large(axes, self._definition, self._nodes[0], self._device)
        source = self._source_names[axes.data]
        if program := self._definition.program:
            axes = dataclasses.replace(axes, **NOT_OURS)
            if (
                program.starts_ranks
                and axes.ranks > 1
                and not (program.takes("ranks") or program.takes("hosts"))
            ):
                unsupported = "its command starts its own ranks, and has no {ranks} to tell it how many"
            if program.loads_a_server and axes.ranks > 1 and not program.starts_ranks:
                unsupported = (
                    "each rank would send the whole load to the server; "
                    "leave out --ranks, or set `starts_ranks` and use {ranks}"
                )
            values = params.placeholder_values(axes, self._device, plan.seed)
            unsupported = params.why_unmapped(workload.name, program, values) or unsupported
        return Case(
            id=case_id(workload.name, axes),
            workload=workload.name,
            definition=self._definition,
            axes=axes,
            weight=self._weight,
            tags=workload.entry.tags,
            varied=varied,
            widest=self._widest,
            share_of_host=min(self._widest, self._nodes[0].slots),
            on_one_host=self._on_one_host,
            modified=[axis for axis, departs in departures.items() if departs],
            source=source,
            strategy=strategy,
            strategy_digest=self._digests.get(axes.strategy),
            link_bits_per_second=link,
            unsupported=unsupported or too_large,
            chosen=placed.chosen if placed else [],
            is_too_large=bool(too_large),
        )


def _each_host(nodes: Sequence[Node]) -> list[list[Node]]:
    """Return each host as a cluster of one node, with at least the most common number of devices.

    A host that lacks a device then gets the same cases as the others, and so cannot pass. All have the
    most common memory too, so that they get the same layouts.
    """
    usual = max(statistics.multimode(node.capacity for node in nodes))
    memory = statistics.mode(node.memory_bytes for node in nodes)
    return [
        [dataclasses.replace(node, capacity=max(node.capacity, usual), memory_bytes=memory)] for node in nodes
    ]


def require_sweeps(selected: Sequence[Selected], plan: Plan) -> None:
    """Raise UserError if a sweep is asked of a workload that has none, or of a run in which none has."""
    takers = ", ".join(name for name, definition in catalog.built_in().items() if definition.takes_sweep)
    for workload in selected:
        if workload.entry.sweep and not workload.definition.takes_sweep:
            raise UserError(
                f"The suite gives {workload.name} `sweep = true`, which is only for {takers}. Remove it."
            )
    if plan.sweep and not any(workload.definition.takes_sweep for workload in selected):
        raise OptionError("sweep", f"None of these workloads takes --sweep. It is for {takers}.")


def expand(
    selected: Sequence[Selected],
    plan: Plan,
    size: str,
    device: str,
    nodes: Sequence[Node],
    sources: Mapping[str, Source],
) -> list[Case]:
    """Return a case for each selected workload and each combination of its values on the axes.

    A workload's first case has the baseline's value on every axis.
    """
    selected = [inference.as_planned(workload, plan) for workload in selected]
    selected = [*selected, *map(twin_of, selected if plan.twins else ())]
    groups = _each_host(nodes) if plan.each_host else [list(nodes)]
    plan.check_size(len(groups) * len(selected))
    if plan.copies and plan.copies > 1 and plan.ranks not in ([], [1]):
        raise OptionError("copies", "--copies is for cases of one rank. Leave out --copies or --ranks.")
    require_sweeps(selected, plan)
    for data in plan.data:
        if (source := sources.get(data.name)) and not any(
            source.serves(workload.definition.reads) for workload in selected
        ):
            raise OptionError(
                "data",
                f"--data {data.name} holds {source.kind}, which none of these workloads reads. "
                "`trainmark list` shows what each one reads.",
            )
    cases = [
        settled(case)
        for workload, values in [(workload, params.values_of(workload, plan)) for workload in selected]
        for group in groups
        for case in _WorkloadMatrix(workload, plan, size, device, group, sources, values).cases()
    ]
    require_unique_ids(cases)
    params.require_distinct_commands(cases, device, plan.seed)
    return with_baseline_files(cases, plan)
