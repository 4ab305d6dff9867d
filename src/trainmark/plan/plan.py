"""What the user asked for: the options of `run`, from the command line or a plan file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from trainmark.errors import UserError
from trainmark.plan import files
from trainmark.plan.suite import is_suite_file
from trainmark.plan.values import Count, Data, Precision, Size, WorkloadName
from trainmark.worker.protocol import ACCELERATORS

DEFAULT_ROUNDS = 9
DEFAULT_TIMEOUT_SECONDS = 600.0

T = TypeVar("T")


def _distinct(values: list[T]) -> list[T]:
    return list(dict.fromkeys(values))


def _rocm_is_cuda(value: Any) -> Any:
    return "cuda" if str(value).strip().lower() == "rocm" else value


Axis = Annotated[list[T], BeforeValidator(files.split_commas), AfterValidator(_distinct)]
Repeated = Annotated[list[T], BeforeValidator(files.as_list), AfterValidator(_distinct)]
Seconds = Annotated[files.Number, Field(gt=0, le=7 * 86_400)]


class Plan(files.Table):
    workloads: Repeated[WorkloadName] = []
    suite: str = "classic"
    skip: Axis[str] = []
    size: Size | None = None
    device: Annotated[str, files.one_of(("auto", "cpu", *ACCELERATORS)), BeforeValidator(_rocm_is_cuda)] = (
        "auto"
    )
    batch: Axis[Count] = []
    precision: Axis[Precision] = []
    ranks: Axis[Count] = []
    data: Repeated[Data] = []
    copies: Count | None = None
    rounds: Annotated[Count, Field(le=1000)] | None = None
    seconds: Seconds | None = None
    steps: Count | None = None
    timeout: Seconds | None = None
    quick: bool = False
    seed: Annotated[files.Integer, Field(ge=0, lt=2**31)] = 0

    @field_validator("suite")
    @classmethod
    def _suite_path(cls, name: str, info: ValidationInfo) -> str:
        return files.absolute(name, info) if is_suite_file(name) else name

    @field_validator("workloads", mode="before")
    @classmethod
    def _commas_between_names(cls, value: Any) -> Any:
        names = files.as_list(value)
        return [
            one
            for name in names
            for one in ([name] if os.path.isfile(str(name)) else files.split_commas(name))
        ]


@dataclass(frozen=True)
class Timing:
    rounds: int
    window_seconds: float
    steps: int | None
    warmup_steps: int
    warmup_seconds: float
    timeout_seconds: float


def timing(plan: Plan, size: str) -> Timing:
    window, warmup_steps, warmup_seconds = {
        "full": (10.0, 5, 2.0),
        "small": (3.0, 3, 0.5),
        "tiny": (0.2, 2, 0.05),
    }[size]
    if plan.quick:
        window, warmup_steps, warmup_seconds = min(window, 1.0), 2, min(warmup_seconds, 0.3)
    window = plan.seconds or window
    return Timing(
        rounds=plan.rounds or (1 if plan.quick else DEFAULT_ROUNDS),
        window_seconds=window,
        steps=plan.steps,
        warmup_steps=warmup_steps,
        warmup_seconds=warmup_seconds,
        timeout_seconds=plan.timeout or max(DEFAULT_TIMEOUT_SECONDS, 3 * window),
    )


def _given(plan: Plan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in plan.model_fields_set}


def make_plan(options: Mapping[str, Any], plan_file: Path | None = None) -> Plan:
    """Options that were given on the command line override the plan file's."""
    layers = [files.load(Plan, plan_file.expanduser(), "plan")] if plan_file else []
    layers.append(files.validate(Plan, options, Path.cwd(), lambda keys: "--" + keys[0].replace("_", "-")))
    merged: dict[str, Any] = {}
    for layer in layers:
        if layer.seconds and layer.steps:
            raise UserError("--seconds and --steps both set the length of a window. Give one of them.")
        if layer.seconds or layer.steps:
            merged.update(seconds=None, steps=None)
        merged.update(_given(layer))
    plan = Plan().model_copy(update=merged)
    for data in plan.data:
        if not os.path.exists(data.path):
            raise UserError(f"--data {data.name} does not exist (looked for {data.path}). Check the path.")
    return plan
