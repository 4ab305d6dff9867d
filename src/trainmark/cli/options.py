"""The options that make up a plan. They arrive as text; `trainmark.plan.plan` checks them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer

F = TypeVar("F", bound=Callable[..., None])


def one(metavar: str, text: str) -> Any:
    return Annotated[str | None, typer.Option(metavar=metavar, help=text)]


def many(metavar: str, text: str) -> Any:
    return Annotated[list[str] | None, typer.Option(metavar=metavar, help=text)]


def switch(name: str, text: str) -> Any:
    return Annotated[bool | None, typer.Option(name, help=text)]


PLAN = {
    "workloads": Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORKLOAD]...", help="Names, or your own .py files. With none, the whole suite."
        ),
    ],
    "batch": many("N,...", "Axis: the batch of each rank."),
    "precision": many("P,...", "Axis: fp32, tf32, fp16 or bf16."),
    "ranks": many("N,...", "Axis: data-parallel processes."),
    "data": many("PATH", "Axis, by repeating: class folders of images, IDX files or a text."),
    "suite": one("NAME|FILE", "Workloads and weights. [default: classic]"),
    "skip": many("NAME,...", "Workloads to leave out."),
    "size": one("SIZE", "full, small or tiny. [default: full on an accelerator, else small]"),
    "device": one("DEVICE", "auto, cpu, cuda (also for ROCm), xpu or mps. [default: auto]"),
    "copies": one("N", "Copies of a one-rank case to run at once. [default: one an accelerator]"),
    "rounds": one("N", "Trials of each case; 6 or more give intervals. [default: 9]"),
    "seconds": one("S", "Length of a timed window. [default: 10 at full, 3 at small]"),
    "steps": one("N", "Time this many steps instead."),
    "timeout": one("S", "Limit for one trial. [default: 600]"),
    "quick": switch("--quick", "One round of 1 s windows."),
    "seed": one("N", "For weights, input and the order of trials. [default: 0]"),
}


def takes(options: Mapping[str, Any]) -> Callable[[F], F]:
    """Gives a command these options, which reach it as `**options`."""

    def decorate(command: F) -> F:
        keyword = inspect.Parameter.KEYWORD_ONLY
        own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        added = [
            inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in options.items()
        ]
        command.__signature__ = inspect.Signature([*added, *(one.replace(kind=keyword) for one in own)])  # type: ignore[attr-defined]
        command.__annotations__ = {**options, **{one.name: one.annotation for one in own}}
        return command

    return decorate


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, [], False)}
