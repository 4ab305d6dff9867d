"""Gives the cases of a workload their layouts, from the options and the nodes alone."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.errors import OptionError
from trainmark.plan.cases import Case
from trainmark.plan.catalog import Definition
from trainmark.plan.llm import advice
from trainmark.plan.llm.advice import DEGREES
from trainmark.plan.llm.choice import Request, choose, fits, possible_choices, with_one_global_batch
from trainmark.plan.llm.memory import memory_bytes
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.types import LARGEST
from trainmark.plan.placement import Node, nodes_for, process_counts
from trainmark.plan.selection import Selected
from trainmark.worker.llm.architecture import DEFAULT_SEQUENCE, Architecture

_MAX_USUAL_TP = 8


@dataclass(frozen=True)
class Placed:
    """A case's values on the axes of its layout, and which of them the planner chose."""

    axes: dict[str, Any]
    chosen: list[str]
    too_large: str | None  # why it does not fit in memory


@dataclass(frozen=True)
class MemoryEstimate:
    """The estimated peak of the tensors on a case's fullest rank."""

    memory_bytes: int
    fits: bool | None  # None if the nodes' memory is not known


def has_layout(definition: Definition, plan: Plan) -> bool:
    """Return whether a workload's cases have a layout in place of a strategy."""
    is_asked = plan.shard or (plan.tp and definition.has_tensor_parallel_plan)
    return bool(definition.trains and (definition.architecture or is_asked))


def default_sequence(model: Architecture, size: str) -> int:
    """Return the size's sequence, cut to a sliding window and to a length that the experts share evenly."""
    tokens = min(DEFAULT_SEQUENCE[size], model.window or DEFAULT_SEQUENCE[size])
    sized = model.at_size(size)
    group = _MAX_USUAL_TP * sized.experts // sized.active_experts if sized.experts else 1
    return tokens // group * group or tokens


def default_ranks(definition: Definition, plan: Plan, nodes: Sequence[Node], device: str) -> int:
    """Return all devices for a large language model, and otherwise the fewest ranks for the given degrees.

    A host's CPU counts as one device, unless its ranks are given.
    """
    model = definition.architecture
    takes = {
        "tp": definition.has_tensor_parallel_plan,
        "pp": model,
        "ep": model and model.experts,
        "shard": True,
    }
    tp, pp, ep, shard = (math.lcm(*getattr(plan, name)) if takes[name] else 1 for name in DEGREES)
    fewest = pp * math.lcm(tp * shard, ep)
    if not model or (plan.copies or 1) > 1:
        return fewest
    if device != "cpu" or any(node.ranks_per_node or node.listed_slots for node in nodes):
        return max(1, sum(node.slots for node in nodes))
    return fewest * math.ceil(len(nodes) / fewest)


def cut_layers(name: str, model: Architecture, size: str, layers: int | None) -> int | None:
    """Return the value of the axis `layers`, which is None for a model that keeps its depth."""
    usual = model.at_size(size).layers
    if layers and layers > max(model.layers, usual):
        raise OptionError(
            "layers", f"--layers {layers} is more than the {model.layers} layers of {name}. Give fewer."
        )
    return None if layers == usual else layers


def _hosts(ranks: int, nodes: Sequence[Node], device: str) -> tuple[int, int | None]:
    """Return the ranks of which every host has a multiple, and the least memory that a rank has."""
    used = [pair for pair in zip(nodes, process_counts(ranks, nodes, device), strict=True) if pair[1]]
    sizes = [
        node.memory_bytes // (count if device == "cpu" else 1) for node, count in used if node.memory_bytes
    ]
    return math.gcd(ranks, *(count for _, count in used)), min(sizes, default=None)


def _request(
    workload: Selected, plan: Plan, size: str, values: Mapping[str, Any], hosts: tuple[int, int | None]
) -> Request:
    model = workload.definition.architecture
    if model:
        layers, model = cut_layers(workload.name, model, size, plan.layers), model.at_size(size)
        model = dataclasses.replace(model, layers=layers or model.layers)
    is_largest = values["batch"] == LARGEST
    if values["pp"] > 1 and plan.keep_weights:
        raise OptionError(
            "pp", "--keep-weights cannot gather the weights of a pipeline. Leave out one of them."
        )
    if values["pp"] > 1 and is_largest:
        raise OptionError(
            "pp", "A pipeline's memory does not grow with its batch. Give a number, not --batch max."
        )
    usual_batch = workload.entry.batch.get(size, workload.definition.batch[size])
    batch = values["batch"] if plan.batch or (model and size in workload.entry.batch) else 0
    if is_largest:  # where the search begins
        batch = 1 if model else usual_batch
    return Request(
        model,
        values["ranks"],
        *hosts,
        sequence=values["sequence"],
        precision=values["precision"],
        usual_batch=usual_batch,
        tp=values["tp"],
        pp=values["pp"] or int(plan.keep_weights or is_largest),
        ep=values["ep"],
        shard=values["shard"],
        recompute=values["recompute"],
        batch=0 if plan.global_batch else batch,
        global_batch=plan.global_batch or 0,
        micro_batch=plan.micro_batch or 0,
    )


def lay_out(
    workload: Selected,
    plan: Plan,
    size: str,
    device: str,
    nodes: Sequence[Node],
    combinations: Sequence[Mapping[str, Any]],
) -> list[Placed]:
    """Complete each combination of a workload's values. Raise OptionError if one is impossible."""
    hosts = {ranks: _hosts(ranks, nodes, device) for ranks in {values["ranks"] for values in combinations}}
    asked = [_request(workload, plan, size, values, hosts[values["ranks"]]) for values in combinations]
    for request in asked:
        if not possible_choices(request):
            raise advice.impossible(workload.name, request)
    placed = []
    for values, request, shared in zip(combinations, asked, with_one_global_batch(asked), strict=True):
        choice = choose(shared)
        axes = {name: getattr(choice.layout, name) for name in DEGREES}
        axes.update(batch=choice.batch, micro_batch=choice.micro_batch, recompute=choice.recompute)
        if values["batch"] == LARGEST:
            axes["micro_batch"] = plan.micro_batch
        names = axes if request.model else ("shard", "batch")
        chosen = [*(() if plan.ranks else ["ranks"]), *(name for name in names if not getattr(request, name))]
        placed.append(Placed(axes, chosen, advice.why_too_large(shared, device == "cpu")))
    return placed


def estimated_bytes(case: Case) -> int | None:
    """Return the estimated memory of a case's fullest rank, or None if it is not a large language model."""
    if not (case.architecture and case.layout):
        return None
    axes = case.axes
    return memory_bytes(
        case.architecture,
        case.layout,
        sequence=axes.sequence,
        batch=axes.batch,
        micro_batch=axes.micro_batch,
        recompute=axes.recompute,
        precision=axes.precision,
    )


def estimate_memory(case: Case, nodes: Sequence[Node], device: str) -> MemoryEstimate | None:
    """Return a case's estimated memory and whether it fits these nodes, if it is a large language model."""
    if (needed := estimated_bytes(case)) is None:
        return None
    device_bytes = _hosts(case.axes.ranks, nodes_for(case, nodes), device)[1]
    return MemoryEstimate(needed, fits(needed, device_bytes) if device_bytes else None)
