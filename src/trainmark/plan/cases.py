"""A case: a workload with one value on every axis."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from trainmark.plan.axes import AXES, LOOP_AXES, TABLE, AxisRule, param_axis
from trainmark.plan.catalog import COMMAND, IMPORTED, Definition
from trainmark.plan.files.site import DEFAULT_STACK
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.strategies import DDP, UNSHAPED, StrategyChoice
from trainmark.plan.options.types import GENERATED, LARGEST
from trainmark.worker.llm.architecture import Architecture
from trainmark.worker.llm.layout import Layout
from trainmark.worker.params import split_params

Value = int | str
FITS = "fits"
TWIN = " (twin)"  # ends the name of the second copy of a workload in `selftest`
_MAX_PARAMS_IN_ID = 80  # characters, since an id is the name of a folder
_PLAIN_VALUE = r"[a-z0-9_]+|-?[0-9]+(\.[0-9]+)?(e-?[0-9]+)?"


@dataclass(frozen=True)
class Axes:
    """A case's value on each axis. A new field goes last, and has a row in `axes.TABLE`."""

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
    framework: str = TORCH
    cudnn: str = "on"
    stack: str = DEFAULT_STACK
    tuning: str = "tuned"
    largest_batch: bool = False  # `batch` is what --batch max found
    global_batch: int | None = None
    host: str | None = None  # with --each-host
    partition: str | None = None  # in the report of several jobs
    tool: str | None = None  # these two are of an imported log
    device_model: str | None = None
    micro_batch: int | None = None  # as it was asked for. `Case.fit` has one that was found
    tp: int = 0  # these four are 0 in a case that has a strategy instead of a layout
    pp: int = 0
    ep: int = 0
    shard: int = 0
    sequence: int = 0
    recompute: str = ""
    layers: int | None = None  # with --layers
    sweep: bool = False  # a collective's sizes up to `batch`, or matmul's shapes
    params: str = ""  # the values of --param, such as "depth=2,width=64"
    forward_only: bool = False
    setting: str | None = None  # of an imported log: what else makes it other work, such as a server's load

    def stated(self) -> dict[str, Any]:
        """Return the values by axis, with None for what another program did not state."""
        return {name: value if value or value is False else None for name, value in vars(self).items()}


# An empty text or a zero stands for what another program does not say.
NOT_OURS: dict[str, Any] = {name: 0 if isinstance(AXES[name].default, int) else "" for name in LOOP_AXES}
UNSTATED = Axes("", 0, "", ranks=0, stack="", **NOT_OURS)

# CSV columns keep their places for programs that count them, so the fields from `micro_batch` on come last.
# Those from `params` on follow the columns that were added in between.
_FIELDS = list(vars(UNSTATED))
CSV_AXES = _FIELDS[: _FIELDS.index("micro_batch")]
LATER_CSV_AXES = _FIELDS[len(CSV_AXES) : _FIELDS.index("params")]
LAST_CSV_AXES = _FIELDS[_FIELDS.index("params") :]


@dataclass(frozen=True)
class Fit:
    """The remedy for a step that runs out of device memory as it is."""

    micro_batch: int | None = None
    recompute_every: int | None = None  # recompute the activations of every nth block
    advice: str | None = None  # what the user can do, if nothing made it fit


@dataclass(frozen=True)
class Case:
    """A workload with one value on every axis. Each round runs one trial of it."""

    id: str
    workload: str
    definition: Definition
    axes: Axes
    weight: float = 0.0
    tags: list[str] = field(default_factory=list)
    varied: dict[str, Value] = field(default_factory=dict)  # its value on each axis that varies
    widest: int = 1  # the most processes among the cases that it is compared with
    share_of_host: int = 1  # the ranks among which its first host's cores are divided
    on_one_host: bool = False
    modified: list[str] = field(default_factory=list)  # the axes on which it departs from the suite
    source: str | None = None  # the name of the data set that it opens
    strategy: StrategyChoice = DDP
    strategy_digest: str | None = None  # of a user's file
    link_bits_per_second: float | None = None
    unsupported: str | None = None  # why it cannot run, where the plan alone shows that
    tried_batches: dict[int, str] = field(default_factory=dict)  # with --batch max: FITS, or why not
    fit: Fit | None = None
    chosen: list[str] = field(default_factory=list)  # the axes of its layout that the planner chose
    is_too_large: bool = False  # `unsupported` says how much memory its model needs
    baseline_file: str | None = None  # among several named files: the first that its own can be compared with

    @property
    def layout(self) -> Layout | None:
        axes = self.axes
        return Layout(axes.ranks, axes.tp, axes.pp, axes.ep, axes.shard) if axes.shard else None

    @property
    def architecture(self) -> Architecture | None:
        """The large language model that it trains, at its size and depth."""
        if not self.definition.architecture:
            return None
        model = self.definition.architecture.at_size(self.axes.size)
        return replace(model, layers=self.axes.layers or model.layers)

    def __post_init__(self) -> None:
        if self.definition.is_inference:  # whatever a suite or a log says, it is in no score
            object.__setattr__(self, "weight", 0.0)

    @property
    def processes(self) -> int:
        return self.axes.ranks * self.axes.copies

    @property
    def compared_as(self) -> str:
        """The name that it shares with the cases that it is compared with."""
        return self.baseline_file or self.workload.removesuffix(TWIN)

    @property
    def origin(self) -> str:
        """Where the case's rate comes from: a value of `Origin`."""
        return self.definition.definition if self.definition.definition in (COMMAND, IMPORTED) else "measured"


@dataclass(frozen=True)
class Scoring:
    """One combination of the axes that the user varied, and its weighted cases."""

    axes: dict[str, Value]
    cases: list[str]
    inference: list[str] = field(default_factory=list)  # workloads that it leaves out and does not lack


def slug(text: str) -> str:
    """Return a form of the text that is safe in a path. Different texts give different slugs."""
    if re.fullmatch(r"[a-z0-9_]{1,40}", text):
        return text
    safe = re.sub(r"[^a-z0-9_]+", "_", text.lower()).strip("_")[-24:]
    return f"{safe}_{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:6]}"


def _spelled(text: str) -> str:
    """Return a slug that leaves `ddp:0.5` and `2.5gbit` readable."""
    return text.replace(":", ".") if re.fullmatch(r"[a-z0-9-]+(:\d+)?(\.\d+[a-z]*)?", text) else slug(text)


def _spelled_params(text: str) -> str:
    """Return a slug that leaves `lr=1e-3` readable, as `param.lr.1e-3`."""
    parts = "-".join(
        f"{param_axis(slug(name))}.{value if re.fullmatch(_PLAIN_VALUE, value) else slug(value)}"
        for name, value in split_params(text).items()
    )
    return parts if len(parts) <= _MAX_PARAMS_IN_ID else f"params.{slug(text)}"


def _id_part(axis: AxisRule, axes: Axes) -> str:
    value = LARGEST if axis.name == "batch" and axes.largest_batch else getattr(axes, axis.name)
    is_unset = not value and (axis.of_our_loop or not axis.default)
    if (is_unset or value in (axis.default, axis.id_omits)) and axis.name != "ranks":
        return ""
    text = str(value)
    return axis.id_part.format(
        value=text,
        slug=slug(text),
        spelled=_spelled(text),
        dotted=text.replace(":", "."),
        params=_spelled_params(text),
    )


@functools.lru_cache(maxsize=4096)
def case_id(workload: str, axes: Axes) -> str:
    """Return the name of a case and of its folder.

    It depends on the case alone. An axis at its default adds nothing, so new axes change no id.
    """
    return "-".join(filter(None, [slug(workload), *(_id_part(axis, axes) for axis in TABLE)]))


def require_unique_ids(cases: Iterable[Case]) -> None:
    """Raise if two cases have one id, as they would share a folder and mix their trials."""
    seen: dict[str, Case] = {}
    for case in cases:
        if case.id in seen:
            raise RuntimeError(f"Two cases have the id {case.id}: {seen[case.id].axes} and {case.axes}.")
        seen[case.id] = case


def imported_id(workload: str, axes: Axes, unit: str) -> str:
    """Return the id of an imported case.

    A log's names are free text, so a digest replaces most of them.
    """
    stated = {name: value for name, value in axes.stated().items() if value}
    words = [
        workload,
        axes.tool,
        axes.batch and f"b{axes.batch}",
        axes.precision,
        axes.ranks and f"r{axes.ranks}",
        axes.setting,
    ]
    parts = (re.sub(r"[^a-z0-9]+", "_", str(word).lower()).strip("_")[:40] for word in words if word)
    digest = hashlib.sha256(json.dumps([workload, unit, stated], sort_keys=True).encode()).hexdigest()
    return "-".join([*filter(None, parts), digest[:8]])
