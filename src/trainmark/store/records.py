"""The records of a run folder, and how they are written and read."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from trainmark.plan.cases import Case, Scoring
from trainmark.plan.plan import Plan, Timing
from trainmark.plan.suite import Suite
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Load, Measurement, Source

FORMAT = 1

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """What the plan came to on the machine where it began."""

    size: str
    device: str
    device_model: str
    timing: Timing
    platform: Platform
    sources: dict[str, Source]  # by the name that the user gave
    cases: list[Case]
    scorings: list[Scoring]


@dataclass(frozen=True)
class Manifest:
    format: int
    trainmark: str
    created: str
    plan: Plan
    suite: Suite
    setup: Setup | None = None  # None until the machine has been probed


@dataclass(frozen=True)
class Leg:
    """One driver's stretch of work on a run. Resuming begins another."""

    number: int
    started: str
    host: str
    pid: int
    pid_started: float
    environment: dict[str, str] = field(default_factory=dict)
    ended: str | None = None


@dataclass(frozen=True)
class Ending:
    status: str
    reason: str | None
    leg: int
    started: str
    seconds: float
    loads: dict[str, Load] = field(default_factory=dict)  # by host


@dataclass(frozen=True)
class Trial:
    round: int
    ending: Ending
    measurements: list[Measurement]  # one a process, if it ran to its end
    folder: str  # relative to the run's


@dataclass(frozen=True)
class Run:
    path: str
    manifest: Manifest
    legs: list[Leg]
    trials: dict[str, list[Trial]]  # by case id, in order of rounds
    damaged: list[str] = field(default_factory=list)


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def parse(kind: type[T], value: Any) -> T:
    """Raises ValueError if the value does not fit."""
    record: T = _adapter(kind).validate_python(value)
    return record


def encode(record: Any) -> bytes:
    return json.dumps(_adapter(type(record)).dump_python(record), indent=1).encode() + b"\n"


def write(path: Path, record: Any) -> None:
    """A reader sees the old file or the whole new one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(encode(record))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read(kind: type[T], path: Path) -> T:
    return parse(kind, json.loads(path.read_bytes()))
