"""Expands a plan into cases, and says which of them make up each score."""

import dataclasses
import hashlib
import itertools
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmark.errors import UserError
from trainmark.plan import catalog
from trainmark.plan.catalog import Definition
from trainmark.plan.exchange import DDP, UNSHAPED, StrategyChoice
from trainmark.plan.placement import Node
from trainmark.plan.plan import Plan
from trainmark.plan.selection import Selected, file_digest
from trainmark.plan.site import DEFAULT_STACK
from trainmark.plan.values import GENERATED, SYNTHETIC
from trainmark.worker.protocol import Source, is_file_name

MOST_CASES = 100_000

Value = int | str


@dataclass(frozen=True)
class Axes:
    size: str
    batch: int
    precision: str
    ranks: int = 1
    copies: int = 1
    data: str = GENERATED
    loader: str = "fast"
    cold: bool = False
    strategy: str = "ddp"
    link_rate: str = UNSHAPED.name
    framework: str = "torch"
    stack: str = DEFAULT_STACK
    tuning: str = "tuned"
    global_batch: int | None = None
    host: str | None = None  # with --each-host
    partition: str | None = None  # in the report of several jobs


@dataclass(frozen=True)
class Case:
    id: str
    workload: str
    definition: Definition
    axes: Axes
    weight: float = 0.0
    tags: list[str] = field(default_factory=list)
    varied: dict[str, Value] = field(default_factory=dict)  # its place among its workload's cases
    widest: int = 1  # the most processes among the cases that it is compared with
    on_one_host: bool = False
    modified: list[str] = field(default_factory=list)  # the axes on which it departs from the suite
    source: str | None = None  # the name of the data set that it opens
    strategy: StrategyChoice = DDP
    strategy_digest: str | None = None  # of a user's file
    link_bits_per_second: float | None = None

    @property
    def processes(self) -> int:
        return self.axes.ranks * self.axes.copies


@dataclass(frozen=True)
class Scoring:
    """One combination of the axes that the user varied, and its weighted cases."""

    axes: dict[str, Value]
    cases: list[str]


def slug(text: str) -> str:
    """A name that is safe in a path. Different texts give different slugs."""
    if re.fullmatch(r"[a-z0-9_]{1,40}", text):
        return text
    safe = re.sub(r"[^a-z0-9_]+", "_", text.lower()).strip("_")[-24:]
    return f"{safe}_{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:6]}"


def _spelled(text: str) -> str:
    """A slug that leaves `ddp:0.5` and `2.5gbit` readable."""
    return text.replace(":", ".") if re.fullmatch(r"[a-z0-9-]+(:\d+)?(\.\d+[a-z]*)?", text) else slug(text)


def case_id(workload: str, axes: Axes) -> str:
    """It depends on the case alone. An axis at its default adds nothing, so new axes change no id."""
    parts = [slug(workload), axes.size, f"b{axes.batch}", axes.precision, f"r{axes.ranks}"]
    parts += [f"x{axes.copies}"] if axes.copies > 1 else []
    parts += [f"data.{slug(axes.data)}"] if axes.data != GENERATED else []
    parts += [f"loader.{axes.loader}"] if axes.loader != "fast" else []
    parts += ["cold"] if axes.cold else []
    parts += [_spelled(axes.strategy)] if axes.strategy != DDP.name else []
    parts += [f"link.{_spelled(axes.link_rate)}"] if axes.link_rate != UNSHAPED.name else []
    parts += [axes.tuning] if axes.tuning != "tuned" else []
    parts += [f"g{axes.global_batch}"] if axes.global_batch else []
    parts += [f"stack.{slug(axes.stack)}"] if axes.stack != DEFAULT_STACK else []
    parts += [f"host.{slug(axes.host)}"] if axes.host else []
    parts += [f"partition.{slug(axes.partition)}"] if axes.partition else []
    return "-".join(parts)


def _ladder(node: Node, device: str) -> list[int]:
    top = min(2, node.slots) if device == "cpu" else node.slots
    return [*(2**power for power in range((top - 1).bit_length())), top]


def _data_of(one: Selected, plan: Plan, sources: Mapping[str, Source]) -> list[str]:
    reads, own = one.definition.reads, one.entry.data
    readable = [data.name for data in plan.data if data.path and sources[data.name].serves(reads)]
    if readable or (reads and not any(data.path for data in plan.data)):
        named = {*readable, GENERATED, *([SYNTHETIC] if one.definition.trains else [])}
        readable = [data.name for data in plan.data if data.name in named]
    if own and own.path and not readable and not sources[own.name].serves(one.definition.reads):
        raise UserError(f"The suite gives {one.name} the data {own.name}, which it cannot read. Remove that.")
    return readable or [own.name if own else GENERATED]


def _source_of(name: str, names: Sequence[str], one: Selected) -> str | None:
    """Synthetic input is a few batches of the first other data, so that the model is the same."""
    if name == SYNTHETIC:
        others = (*names, one.entry.data.name if one.entry.data else GENERATED, GENERATED)
        name = next(other for other in others if other != SYNTHETIC)
    return name if name != GENERATED or one.definition.generates else None


def _batch_of(chosen: dict[str, Any], plan: Plan) -> int:
    if not plan.global_batch:
        return int(chosen["batch"])
    if plan.global_batch % chosen["ranks"]:
        raise UserError(
            f"--global-batch {plan.global_batch} cannot be split evenly over {chosen['ranks']} ranks. "
            "Choose a multiple of every rank count."
        )
    return int(plan.global_batch // chosen["ranks"])


def _cases_of(
    one: Selected, plan: Plan, size: str, device: str, nodes: Sequence[Node], sources: Mapping[str, Source]
) -> Iterator[Case]:
    definition, entry, fixed = one.definition, one.entry, {}
    strategies = {choice.name: choice for choice in (definition.trains and plan.strategy) or [DDP]}
    links = {link.name: link.bits_per_second for link in (definition.trains and plan.link_rate) or [UNSHAPED]}
    if plan.synthetic:
        definition, name = catalog.synthetic(plan.synthetic.model), plan.synthetic.exchange
        strategies, fixed = {name: StrategyChoice(name, name)}, {"tuning": "plain"}
    digests = {
        name: file_digest(own.definition) for name, own in strategies.items() if is_file_name(own.definition)
    }
    usual: dict[str, Value] = {
        "batch": entry.batch.get(size, definition.batch[size]),
        "precision": entry.precision or definition.precision,
        "data": entry.data.name if entry.data else GENERATED,
        "loader": "fast",
    }
    climbs = definition.scales and not plan.ranks
    ranks = _ladder(nodes[0], device) if climbs else plan.ranks or [1]
    data = _data_of(one, plan, sources)
    opened = {name: _source_of(name, data, one) for name in data}
    streamed = [name for name in data if definition.reads == "images" and opened[name] and name != SYNTHETIC]
    values: dict[str, Sequence[Any]] = {
        "batch": plan.batch or [usual["batch"]],
        "precision": (definition.trains and plan.precision) or [usual["precision"]],
        "data": data,
        "loader": plan.loader if streamed and plan.loader else [usual["loader"]],
        "stack": plan.stack or [DEFAULT_STACK],
        "ranks": ranks,
        "link_rate": list(links),
        "strategy": list(strategies),
    }
    takes_copies = ranks == [1] and not climbs
    usual_copies = nodes[0].slots if takes_copies and device != "cpu" else 1
    copies = plan.copies if takes_copies and plan.copies else usual_copies
    is_shaped = any(links.values())
    slots = sum(node.slots for node in (nodes[:1] if is_shaped else nodes))
    for combination in itertools.product(*values.values()):
        chosen = dict(zip(values, combination, strict=True))
        varied = {axis: value for axis, value in chosen.items() if len(values[axis]) > 1}
        chosen["batch"] = _batch_of(chosen, plan)
        chosen["cold"] = plan.cold and chosen["data"] in streamed
        host = nodes[0].name if plan.each_host else None
        axes = Axes(
            size=size, copies=copies, global_batch=plan.global_batch, host=host, **{**chosen, **fixed}
        )
        modified = [axis for axis, value in usual.items() if chosen[axis] != value]
        modified += ["ranks"] if definition.scales and plan.ranks else []
        modified += ["copies"] if copies != usual_copies else []
        strategy, link = strategies[axes.strategy], links[axes.link_rate] if axes.ranks > 1 else None
        modified += ["strategy"] if axes.ranks > 1 and strategy.definition != DDP.definition else []
        modified += ["cold"] if axes.cold else []
        modified += ["link_rate"] if link else []
        yield Case(
            id=case_id(one.name, axes),
            workload=one.name,
            definition=definition,
            axes=axes,
            weight=entry.weight / (len(ranks) if climbs else 1),
            tags=entry.tags,
            varied=varied,
            widest=max([copies, *(count for count in ranks if count <= slots)]),
            on_one_host=climbs or takes_copies or plan.each_host or is_shaped,
            modified=modified,
            source=opened[axes.data],
            strategy=strategy,
            strategy_digest=digests.get(axes.strategy),
            link_bits_per_second=link,
        )


def _each_host(nodes: Sequence[Node]) -> list[list[Node]]:
    """A host that lacks a device gets the fleet's cases, and so cannot pass."""
    usual = max(statistics.multimode(node.capacity for node in nodes))
    return [[dataclasses.replace(node, capacity=max(node.capacity, usual))] for node in nodes]


def _axes_of(plan: Plan) -> dict[str, Sequence[Value]]:
    axes: dict[str, Sequence[Value]] = {"batch": plan.batch, "precision": plan.precision, "ranks": plan.ranks}
    axes.update(data=[data.name for data in plan.data], loader=plan.loader, stack=plan.stack)
    axes.update(link_rate=[one.name for one in plan.link_rate], strategy=[one.name for one in plan.strategy])
    return {axis: values for axis, values in axes.items() if len(values) > 1}


def expand(
    selected: Sequence[Selected],
    plan: Plan,
    size: str,
    device: str,
    nodes: Sequence[Node],
    sources: Mapping[str, Source],
) -> list[Case]:
    """A workload's first case has the baseline's value on every axis."""
    groups = _each_host(nodes) if plan.each_host else [list(nodes)]
    count = len(groups) * len(selected) * math.prod(len(values) for values in _axes_of(plan).values())
    if count > MOST_CASES:
        raise UserError(
            f"The axes multiply to {count:,} cases, over the limit of {MOST_CASES:,}. Vary fewer."
        )
    if plan.copies and plan.copies > 1 and plan.ranks not in ([], [1]):
        raise UserError("--copies is for cases of one rank. Leave out --copies or --ranks.")
    for data in plan.data:
        if (source := sources.get(data.name)) and not any(
            source.serves(one.definition.reads) for one in selected
        ):
            raise UserError(
                f"--data {data.name} holds {source.kind}, which none of these workloads reads. "
                "`trainmark list` shows what each one reads."
            )
    return [
        case
        for one in selected
        for group in groups
        for case in _cases_of(one, plan, size, device, group, sources)
    ]


def scorings(plan: Plan, cases: Sequence[Case]) -> list[Scoring]:
    by_host: dict[str | None, list[Case]] = {}
    for case in cases:
        by_host.setdefault(case.axes.host, []).append(case)
    return [
        Scoring({**scoring.axes, "host": host}, scoring.cases) if host else scoring
        for host, own in by_host.items()
        for scoring in _scorings(plan, own)
    ]


def _scorings(plan: Plan, cases: Sequence[Case]) -> list[Scoring]:
    """A workload that an axis does not reach, as precision does not reach `loader`, counts in every score."""
    axes = _axes_of(plan)
    blocks: dict[str, dict[tuple[Value | None, ...], list[Case]]] = {}
    for case in cases:
        if case.weight:
            place = tuple(case.varied.get(axis) for axis in axes)
            blocks.setdefault(case.workload, {}).setdefault(place, []).append(case)
    reached = {
        name: [{place[n] for place in block} for n in range(len(axes))] for name, block in blocks.items()
    }
    found: dict[tuple[str, ...], Scoring] = {}
    for combination in itertools.product(*axes.values()):
        ids = []
        for name, block in blocks.items():
            choices = zip(combination, reached[name], next(iter(block)), strict=True)
            ids += [
                case.id for case in block[tuple(want if want in has else base for want, has, base in choices)]
            ]
        found.setdefault(tuple(ids), Scoring(dict(zip(axes, combination, strict=True)), ids))
    return [scoring for scoring in found.values() if scoring.cases]
