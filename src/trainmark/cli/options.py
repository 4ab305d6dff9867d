"""The options that make up a plan. They arrive as text; `trainmark.plan.options.plan` checks them."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from trainmark.cli import completion
from trainmark.errors import UserError
from trainmark.plan.axes import AXES

F = TypeVar("F", bound=Callable[..., None])


def value_option(metavar: str, text: str, name: str = "") -> Any:
    """Return the annotation of an option that takes a single value. Its `name` finds what a shell offers."""
    return Annotated[
        str | None, typer.Option(metavar=metavar, help=text, autocompletion=completion.values_of(name))
    ]


def list_option(metavar: str, text: str, name: str = "") -> Any:
    """Return the annotation of an option that can be given several times."""
    return Annotated[
        list[str] | None, typer.Option(metavar=metavar, help=text, autocompletion=completion.values_of(name))
    ]


def switch(name: str, text: str) -> Any:
    """Return the annotation of an on/off option. Its value is None if it is not given."""
    return Annotated[bool | None, typer.Option(name, help=text)]


PLAN = {
    "workloads": Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORKLOAD]...",
            help="Names, your own .py files, or Hugging Face configs. With none, the whole suite.",
            autocompletion=completion.workloads,
        ),
    ],
    **{name: list_option(axis.metavar, axis.help, name) for name, axis in AXES.items()},
    "param": list_option(
        "NAME=VALUE,...", "Axis of your own: self.param(NAME, default) in a file, or {NAME} in a command."
    ),
    "layers": value_option("N", "Cut a large language model down to this many layers."),
    "sweep": switch(
        "--sweep", "Time a collective at every size up to --batch, and find matmul's best shape."
    ),
    "script": list_option(
        '"FILE ARGS"', "An unchanged PyTorch training script, whose optimizer steps are timed and verified."
    ),
    "items_per_step": list_option(
        "N", 'What a step of --script holds on one rank, such as 64 or "{batch}*512 tokens".'
    ),
    "soak": value_option(
        "TIME", "Train each case for this long, such as 30m, to see whether the rate holds."
    ),
    "profile": switch("--profile", "Save a trace of a few untimed steps, for Perfetto."),
    "target_accuracy": value_option("SHARE", "Train until this accuracy on held-out images, such as 0.88."),
    "epochs": value_option("N", "Train for this many passes over --data, testing on held-out images."),
    "keep_weights": switch("--keep-weights", "Keep the first round's trained model, for `inspect`."),
    "forward_only": switch("--forward-only", "Time inference of the built-in classifiers and transformers."),
    "cold": switch("--cold", "Keep images out of the page cache, to measure storage."),
    "scratch": value_option("DIR", "A folder on the storage that `checkpoint` measures."),
    "global_batch": value_option("N", "Split this batch over the data-parallel replicas: strong scaling."),
    "micro_batch": value_option(
        "N", "Accumulate gradients over micro-batches of this size. [default: only if needed]"
    ),
    "ranks_per_node": value_option("N", "Fill each host with this many ranks. [default: its devices]"),
    "each_host": switch("--each-host", "Run on every host by itself, all at once, and name the bad ones."),
    "suite": value_option(
        "NAME|FILE",
        "Workloads and weights: classic, modern, llm, accept or a file. [default: classic]",
        "suite",
    ),
    "skip": list_option("NAME,...", "Workloads to leave out."),
    "size": value_option(
        "SIZE", "full, small or tiny. [default: full on an accelerator, else small]", "size"
    ),
    "device": value_option(
        "DEVICE", "auto, cpu, cuda (also for ROCm), xpu or mps. [default: auto]", "device"
    ),
    "copies": value_option("N", "Copies of a one-rank case to run at once. [default: one per accelerator]"),
    "rounds": value_option("N", "Trials of each case; 6 or more give intervals. [default: 9]"),
    "seconds": value_option("S", "Length of a timed window. [default: 10 at full, 3 at small]"),
    "steps": value_option("N", "Time this many steps instead."),
    "timeout": value_option(
        "S", "Time limit for one trial. [default: 600, more to compile or for a large model]"
    ),
    "quick": switch("--quick", "One round of 1 s windows."),
    "no_interleave": switch("--no-interleave", "Time compared cases in whole windows, not in turns."),
    "seed": value_option("N", "For weights, input and the order of trials. [default: 0]"),
}
WHERE = {
    "site": value_option("FILE", "The cluster's stacks and defaults. [default: $TRAINMARK_SITE]"),
    "hosts": list_option(
        "FILE|LIST", "A host file, or a list such as gpu[01-04]. [default: the allocation's]"
    ),
    "launcher": value_option("NAME", "ssh, srun, mpirun or oarsh. [default: the allocation's, else ssh]"),
    "interface": value_option(
        "NAME", "The network interface for ranks. [default: the fastest that all share]"
    ),
    "rendezvous": value_option("HOST[:PORT]", "The address at which the others reach the first host."),
    "start_timeout": value_option(
        "S", "Time limit for each step of starting up. [default: 300, and more for large jobs and containers]"
    ),
}
JOB = {
    "nodes": value_option("N", "Nodes to ask for. [default: what --ranks needs]"),
    "time": value_option("HH:MM:SS", "The job's time limit. [default: from the estimate]"),
    "gpus_per_node": value_option("N", "GPUs to ask for on each node."),
    "cores_per_node": value_option("N", "Cores to ask for on each node."),
    "account": value_option("NAME", "The account or project to charge."),
    "partition": list_option(
        "NAME,...", "The partition or queue. Several give one job each, and one report."
    ),
    "properties": value_option("SQL", "OAR's properties."),
    "job_type": list_option("TYPE,...", "OAR's job types."),
    "directive": list_option("TEXT", "One more directive for the scheduler, such as --directive=--qos=high."),
    "exclusive": switch("--exclusive/--no-exclusive", "Ask for whole nodes. [default: yes]"),
}

PlanFile = Annotated[
    Path | None, typer.Option("--plan", metavar="FILE", help="These options in a TOML file.")
]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The run folder. [default: a new one in trainmark-runs]"),
]
Resume = Annotated[
    Path | None, typer.Option("--resume", metavar="RUN", help="Run the remaining trials of a stopped run.")
]
Weights = Annotated[
    str | None, typer.Option("--suite", metavar="NAME|FILE", help="Score with this suite's weights.")
]
ReferenceFile = Annotated[
    Path | None,
    typer.Option("--reference", metavar="FILE", help="Check the run against this reference file."),
]
Junit = Annotated[
    Path | None, typer.Option("--junit", metavar="FILE", help="Also write the check as JUnit XML.")
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="With --resume, also test bad hosts or failed cases again.")
]
Trust = Annotated[
    bool, typer.Option("--trust", help="With --resume, run the code of a folder that came from elsewhere.")
]


def takes(options: Mapping[str, Any]) -> Callable[[F], F]:
    """Return a decorator that adds these options to a command, which receives them as `**options`."""

    def decorate(command: F) -> F:
        keyword = inspect.Parameter.KEYWORD_ONLY
        declared = [
            parameter.replace(kind=keyword)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        added = [
            inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in options.items()
        ]
        command.__signature__ = inspect.Signature([*added, *declared])  # type: ignore[attr-defined]
        command.__annotations__ = {
            **options,
            **{parameter.name: parameter.annotation for parameter in declared},
        }
        return command

    return decorate


def _expanded(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_expanded, value)]
    if not (isinstance(value, Path) and str(value).startswith("~")):
        return value
    return Path(os.path.expanduser(value)).absolute()  # a name such as ~bid.csv stays a name


def expands_paths(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that a leading `~` in its path arguments is expanded.

    A shell leaves the `~` of `--out=~/run` as it is.
    """

    @functools.wraps(command)
    def call(**arguments: Any) -> None:
        command(**{name: _expanded(value) for name, value in arguments.items()})

    return call


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user set, without those that are None, empty, False or zero."""
    return {name: value for name, value in options.items() if value not in (None, [], (), False)}


def check_resume(resume: Path | None, retry_failed: bool, trust: bool, others: Mapping[str, Any]) -> None:
    """Raise UserError if an option needs --resume and lacks it, or cannot be used with it."""
    if retry_failed and not resume:
        raise UserError("--retry-failed needs the run to retry. Give it with --resume RUN.")
    if trust and not resume:
        raise UserError("--trust is for a run that came from elsewhere. Give it with --resume RUN.")
    if resume and (extra := [name.replace("_", "-") for name in given(others) if name not in WHERE]):
        raise UserError(
            f"--resume continues a run as it was planned, so it takes no {', '.join(extra)}. Leave that out."
        )
