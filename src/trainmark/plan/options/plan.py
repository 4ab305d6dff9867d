"""What the user asked for: the options of `run`, from the command line or a plan file."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from trainmark.plan.axes import AXES, param_axis, starting_with
from trainmark.plan.files import validation
from trainmark.plan.files.suite import BUILT_IN, is_suite_file, no_such_suite
from trainmark.plan.options import limits
from trainmark.plan.options.hostlist import Hosts
from trainmark.plan.options.param_values import ParamValues
from trainmark.plan.options.script_options import ItemsPerStep, Script
from trainmark.plan.options.strategies import Link, Strategy
from trainmark.plan.options.types import (
    Axis,
    Batch,
    Count,
    Data,
    Executable,
    FilePath,
    FrameworkName,
    Launcher,
    Name,
    Precision,
    Ranks,
    RendezvousAddress,
    Repeated,
    Size,
    Word,
    WorkloadName,
    parse_duration,
)
from trainmark.worker.protocol import ACCELERATORS, COMPILING_TUNINGS, TUNINGS

if TYPE_CHECKING:
    from trainmark.plan.cases import Case

DEFAULT_ROUNDS = 9
DEFAULT_TIMEOUT_SECONDS = 600.0
_COMPILING_TIMEOUT_SECONDS, _WEEK_SECONDS = 3600.0, 7 * 86_400.0
_LARGE_MODEL_SECONDS = 1800.0  # more, since a step of the largest can take a minute
_SCORE_ORDER = starting_with("batch", "precision", "ranks", "data", "loader", "stack", "link_rate")


def _rocm_is_cuda(value: Any) -> Any:
    return "cuda" if str(value).strip().lower() == "rocm" else value


def _switch(value: Any) -> Any:
    return {"true": "on", "false": "off"}.get(str(value).strip().lower(), value)


def _share(value: Any) -> Any:
    percent = re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", str(value), re.ASCII)
    return float(f"{percent[1]}e-2") if percent else value


def _at_most_one(share: float) -> float:
    if not 0 < share <= 1:
        raise ValueError(f"{share:g} is not a share of the images. Write it like 0.88 or 88%.")
    return share


def _duration(value: Any) -> str:
    if not 0 < parse_duration(value) <= _WEEK_SECONDS:
        raise ValueError("give a time from 1s to 7d.")
    return f"{parse_duration(value)}s"


Share = Annotated[validation.Number, BeforeValidator(_share)]
Seconds = Annotated[validation.Number, Field(gt=0, le=_WEEK_SECONDS)]


class Synthetic(validation.TomlTable):
    """The options of Horovod's synthetic benchmark, with its defaults."""

    model: Name = "resnet50"
    batch_size: Count = 32
    num_warmup_batches: Annotated[validation.Integer, Field(ge=0)] = 10
    num_batches_per_iter: Count = 10
    num_iters: Annotated[Count, Field(le=100_000)] = 10
    fp16_allreduce: bool = False
    use_adasum: bool = False
    strategy: Annotated[str, validation.one_of(("ddp", "horovod"))] | None = None
    python: Executable | None = None

    @property
    def exchange(self) -> str:
        """The strategy's full name."""
        name = "horovod-adasum" if self.use_adasum else self.strategy or "ddp"
        return f"{name}-fp16" if self.fp16_allreduce else name

    @model_validator(mode="after")
    def _check_adasum(self) -> "Synthetic":
        if self.use_adasum and self.strategy == "ddp":
            raise ValueError("use-adasum needs Horovod. Leave out --strategy ddp.")
        return self


class Plan(validation.TomlTable):
    """The validated options of a run, before they are resolved for any hardware."""

    workloads: Repeated[WorkloadName] = []
    script: Repeated[Script] = []
    items_per_step: Annotated[list[ItemsPerStep], BeforeValidator(validation.as_list)] = []
    suite: str = "classic"
    skip: Axis[Name] = []
    size: Size | None = None
    device: Annotated[
        str, validation.one_of(("auto", "cpu", *ACCELERATORS)), BeforeValidator(_rocm_is_cuda)
    ] = "auto"
    batch: Axis[Batch] = []
    precision: Axis[Precision] = []
    ranks: Axis[Ranks] = []
    strategy: Axis[Strategy] = []
    link_rate: Axis[Link] = []
    data: Repeated[Data] = []
    loader: Axis[Annotated[str, validation.one_of(AXES["loader"].choices)]] = []
    cold: bool = False
    stack: Axis[Name] = []
    framework: Axis[FrameworkName] = []
    cudnn: Axis[Annotated[str, validation.one_of(AXES["cudnn"].choices), BeforeValidator(_switch)]] = []
    epochs: Annotated[validation.Number, Field(ge=0.25, le=10_000)] | None = None
    target_accuracy: Annotated[Share, AfterValidator(_at_most_one)] | None = None
    tuning: Axis[Annotated[str, validation.one_of(TUNINGS)]] = []
    tp: Axis[Ranks] = []
    pp: Axis[Ranks] = []
    ep: Axis[Ranks] = []
    shard: Axis[Ranks] = []
    sequence: Axis[Annotated[Count, Field(ge=2, le=2**24)]] = []
    recompute: Axis[Annotated[str, validation.one_of(AXES["recompute"].choices)]] = []
    param: ParamValues = {}
    layers: Count | None = None
    sweep: bool = False
    soak: Annotated[str, BeforeValidator(_duration)] | None = None
    profile: bool = False
    scratch: FilePath | None = None
    keep_weights: bool = False
    forward_only: bool = False
    global_batch: Count | None = None
    micro_batch: Count | None = None
    ranks_per_node: Ranks | None = None
    each_host: bool = False
    copies: Ranks | None = None
    rounds: Annotated[Count, Field(le=limits.MAX_ROUNDS)] | None = None
    seconds: Seconds | None = None
    steps: Count | None = None
    timeout: Seconds | None = None
    quick: bool = False
    no_interleave: bool = False
    seed: Annotated[validation.Integer, Field(ge=0, lt=2**31)] = 0

    synthetic: Synthetic | None = None
    twins: bool = False  # each workload runs under a second name too, for `selftest`
    out: FilePath | None = None
    # Where it runs. A resumed run may be given others.
    site: FilePath | None = None
    hosts: Hosts = []
    launcher: Launcher | None = None
    interface: Word | None = None
    rendezvous: RendezvousAddress | None = None
    start_timeout: Seconds | None = None

    @property
    def names_workloads(self) -> bool:
        """Whether the user named workloads or a script, in place of a whole suite."""
        return bool(self.workloads or self.script)

    @property
    def tests_accuracy(self) -> bool:
        """Whether the run trains for a number of epochs or to a target accuracy."""
        return bool(self.epochs or self.target_accuracy)

    @property
    def shapes_links(self) -> bool:
        """Whether --link-rate limits the bandwidth between ranks in any case."""
        return any(link.bits_per_second for link in self.link_rate)

    @property
    def round_count(self) -> int:
        return self.rounds or (1 if self.quick or self.soak else DEFAULT_ROUNDS)

    def values_of(self, axis: str) -> list[int | str]:
        """Return the values asked for on an axis, as a case's `Axes` spells them."""
        return [value if isinstance(value, int | str) else value.name for value in getattr(self, axis)]

    def varied_axes(self) -> dict[str, Sequence[int | str]]:
        """Return the axes that have several values, in the order in which scores are listed."""
        asked = {axis.name: self.values_of(axis.name) for axis in _SCORE_ORDER}
        asked |= {param_axis(name): [*values] for name, values in self.param.items()}
        return {name: values for name, values in asked.items() if len(values) > 1}

    def check_size(self, blocks: int) -> None:
        """Raise UserError if the plan has too many cases or trials.

        `blocks` is the number of workloads, times the number of hosts with --each-host.
        """
        limits.check_matrix(blocks * math.prod(map(len, self.varied_axes().values())), self.round_count)

    @field_validator("suite")
    @classmethod
    def _suite_path(cls, name: str, info: ValidationInfo) -> str:
        if not info.context:
            return name
        if is_suite_file(name, validation.beside(name, info)):
            return validation.absolute(name, info)
        if name.lower() not in BUILT_IN:
            raise ValueError(no_such_suite(name))
        return name.lower()

    @field_validator("workloads", mode="before")
    @classmethod
    def _commas_between_names(cls, value: Any, info: ValidationInfo) -> Any:
        """Split workload names at commas, except in the name of an existing file."""
        names = []
        for name in validation.as_list(value):
            is_whole = not info.context or os.path.isfile(validation.beside(str(name), info))
            names += [name] if is_whole else validation.split_commas(name)
        return names


@dataclass(frozen=True)
class Timing:
    """The number of rounds, and the warm-up, timed window and timeout of each trial."""

    rounds: Annotated[int, Field(le=100_000)]  # checked in a manifest, whose reader looks for each round
    window_seconds: float
    steps: int | None
    warmup_steps: int
    warmup_seconds: float
    timeout_seconds: float
    iterations: int | None = None


def timing(plan: Plan, size: str, cases: Sequence["Case"] = ()) -> Timing:
    """Return the plan's timing, with defaults for this size. The default timeout also suits the `cases`."""
    if synthetic := plan.synthetic:
        timeout = plan.timeout or DEFAULT_TIMEOUT_SECONDS
        return Timing(
            1,
            0.0,
            synthetic.num_batches_per_iter,
            synthetic.num_warmup_batches,
            0.0,
            timeout,
            synthetic.num_iters,
        )
    window, warmup_steps, warmup_seconds = {
        "full": (10.0, 5, 2.0),
        "small": (3.0, 3, 0.5),
        "tiny": (0.2, 2, 0.05),
    }[size]
    if plan.quick:
        window, warmup_steps, warmup_seconds = min(window, 1.0), 2, min(warmup_seconds, 0.3)
    window = parse_duration(plan.soak) if plan.soak else plan.seconds or window
    tunings = {*plan.tuning, *(case.axes.tuning for case in cases)}
    compiles = any(tuning in COMPILING_TUNINGS for tuning in tunings)
    default_timeout = _COMPILING_TIMEOUT_SECONDS if compiles else DEFAULT_TIMEOUT_SECONDS
    if size == "full" and any(case.definition.architecture for case in cases):
        default_timeout += _LARGE_MODEL_SECONDS
    default_timeout = _WEEK_SECONDS if plan.tests_accuracy else default_timeout
    return Timing(
        rounds=plan.round_count,
        window_seconds=window,
        steps=plan.steps,
        warmup_steps=warmup_steps,
        warmup_seconds=warmup_seconds,
        timeout_seconds=plan.timeout or max(default_timeout, 3 * window),
    )
