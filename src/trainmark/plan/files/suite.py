"""A suite: workloads with weights."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trainmark.errors import UserError, suggest
from trainmark.plan.catalog import IMPORTED, SUITES
from trainmark.plan.files import validation
from trainmark.plan.files.external_command import ExternalCommand
from trainmark.plan.options.param_values import FixedParams
from trainmark.plan.options.types import (
    Axis,
    Count,
    Data,
    Name,
    Precision,
    Size,
    WorkloadName,
    is_workload_path,
)
from trainmark.worker.protocol import SIZES, TUNINGS

BUILT_IN = ("classic", "modern", "llm", "accept")
MAX_WEIGHT = 10**9


class Entry(ExternalCommand):
    """One workload of a suite, with its weight and its settings."""

    workload: WorkloadName | None = None  # what to run, where that is not the entry's own name
    weight: Annotated[validation.Number, Field(ge=0, le=MAX_WEIGHT)] = 1.0
    tags: Axis[Name] = []
    batch: dict[Size, Count] = Field(default_factory=dict)
    precision: Precision | None = None
    accelerator_precision: Precision | None = None  # instead, on an accelerator that has it
    data: Data | None = None
    accelerator_tuning: Annotated[str, validation.one_of(TUNINGS)] | None = None  # the default on a GPU
    sweep: bool = False  # as with --sweep
    param: FixedParams = {}  # one value of each, unless --param gives others

    @field_validator("batch", mode="before")
    @classmethod
    def _batch_by_size(cls, value: Any) -> Any:
        return validation.lower_keys(value) if isinstance(value, dict) else dict.fromkeys(SIZES, value)

    @model_validator(mode="after")
    def _check_command(self) -> "Entry":
        for name in ("workload", "data", "accelerator_tuning", "sweep") if self.command else ():
            if getattr(self, name):
                raise validation.KeyNameError(name, f"a command takes no `{name}`. Remove one of them.")
        if self.takes("batch") and not self.batch:
            raise validation.KeyNameError("command", "it has {batch}, so its table needs a `batch`. Add one.")
        return self

    @property
    def program(self) -> ExternalCommand:
        """The keys of the entry that describe an external command."""
        return ExternalCommand.model_construct(
            **{name: getattr(self, name) for name in ExternalCommand.model_fields}
        )


class Suite(validation.TomlTable):
    """A named, versioned set of workloads, with their weights in the score."""

    name: str = ""
    version: str = "1"
    accepts: bool = False  # with --each-host it tests the whole fabric, and it ends with pass or fail
    workloads: dict[str, Entry]

    @field_validator("workloads", mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, dict):
            raise ValueError("write a table for each workload, such as [workloads.wlm].")
        entries = {}
        for name, given in value.items():
            entry: Any = given if isinstance(given, dict | Entry) else {"weight": given}
            is_path = info.context and is_workload_path(name.strip(), info)
            if is_path and not {"workload", "command"} & {*validation.lower_keys(entry)}:
                entry = {**entry, "workload": name}
            entries[name] = entry
        return validation.lower_keys(entries)

    @model_validator(mode="after")
    def _has_weight(self) -> "Suite":
        if self.name != IMPORTED and not any(entry.weight for entry in self.workloads.values()):
            raise validation.KeyNameError("workloads", "no workload has a weight above 0. Give one a weight.")
        return self


def is_suite_file(name: str, path: str) -> bool:
    """Return whether a suite's name refers to a file. `path` is where that file would be."""
    return name.lower() not in BUILT_IN and ("." in name or os.sep in name or os.path.isfile(path))


def no_such_suite(name: str) -> str:
    """Return the error message for an unknown suite."""
    return f"There is no suite '{name}'.{suggest(name, BUILT_IN)} Or give a TOML file's path."


def load_suite(name: str) -> Suite:
    """Read a built-in suite by its name, or a suite file by its path."""
    if (name := name.strip()).lower() in BUILT_IN:
        return validation.load(Suite, SUITES / f"{name.lower()}.toml", "suite")
    if not is_suite_file(name, name):
        raise UserError(no_such_suite(name))
    suite = validation.load(Suite, Path(name), "suite")
    return suite if suite.name else suite.model_copy(update={"name": Path(name).stem})
