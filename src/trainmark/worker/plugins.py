"""Finds the class that a workload's definition names."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import shlex
import sys
import traceback
from pathlib import Path
from typing import TypeVar

from . import imports
from .protocol import PRECISIONS, SIZES, BadInputError, Description, is_file_name
from .script_check import may_define_subclass
from .workload import Workload

T = TypeVar("T")
_FAMILIES = ("", ".generative", ".language", ".large", ".rl", ".vision")


def load(definition: str, digest: str | None = None) -> type[Workload]:
    """Return the workload class for a definition: "module:Class", or the path of a user's file."""
    if is_file_name(definition):
        return load_class(Path(definition), Workload, digest)
    module, _, name = definition.partition(":")
    # A definition names no family, since runs store it and older workers had none.
    paths = (f"{__package__}.workloads{family}.{module}" for family in _FAMILIES)
    path = next(filter(importlib.util.find_spec, paths))
    workload: type[Workload] = getattr(importlib.import_module(path), name)
    return workload


def load_class(path: Path, base: type[T], digest: str | None) -> type[T]:
    """Run a user's file, and return the one subclass of `base` that it defines.

    If `digest` is given, the file's SHA-256 must match it.
    """
    source, name = path.read_bytes(), f"trainmark_user_{base.__name__.lower()}"
    if digest and hashlib.sha256(source).hexdigest() != digest:
        raise BadInputError(f"{path} has changed since the run began. Restore it, or start a new run.")
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path.append(str(path.parent))  # last, so that a file named after a library does not hide it
    imports.follow(base.__name__.lower(), path)
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    classes = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, base) and value.__module__ == name
    }
    leaves = [cls for cls in classes if not any(other is not cls and cls in other.mro() for other in classes)]
    if len(leaves) != 1:
        raise BadInputError(
            f"{path} must define exactly one subclass of trainmark.api.{base.__name__}, "
            f"but defines {len(leaves)}."
        )
    return leaves[0]


def _refusal_of_script(path: Path, base: type) -> BadInputError:
    name = base.__name__
    fix = (
        f'To benchmark a script as it is, run `trainmark run --script "{shlex.quote(str(path))} ARGS"`. '
        if base is Workload
        else ""
    )
    return BadInputError(
        f"{path} defines no subclass of trainmark.api.{name}, so it was not run. {fix}"
        f"To make it a {name.lower()}, add `from trainmark.api import {name}` and derive one class from that."
    )


def try_class(path: Path, base: type[T]) -> type[T] | None:
    """Load a user's class to check it. Return None if one of the file's imports fails.

    A failed import is a fault of the stack, and the trial will report what is missing. Any other error is
    raised as `BadInputError`.
    """
    try:
        if not may_define_subclass(path, base.__name__):
            raise _refusal_of_script(path, base)
        return load_class(path, base, None)
    except BadInputError:
        raise
    except ImportError:
        return None
    except (Exception, SystemExit) as error:
        line_numbers = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f", line {line_numbers[-1]}" if line_numbers else ""
        raise BadInputError(f"{path}{where} cannot be loaded: {type(error).__name__}: {error}") from error


def describe(definition: str) -> Description:
    """Check a user's workload file, and return what it declares about itself."""
    path = Path(definition)
    workload = try_class(path, Workload)
    if workload is None:
        return Description()
    default_batch = workload.default_batch
    batch = default_batch if isinstance(default_batch, dict) else dict.fromkeys(SIZES, default_batch)
    problems = {
        "`default_batch` must be a positive integer, or a dict of them for full, small and tiny": not all(
            isinstance(batch.get(size), int) and batch[size] > 0 for size in SIZES
        ),
        f"`default_precision` must be one of {', '.join(PRECISIONS)}": (
            workload.default_precision not in PRECISIONS
        ),
        '`reads` must be "images", "text", "pairs" or None': (
            workload.reads not in ("images", "text", "pairs", None)
        ),
        "`trains` must be True or False": not isinstance(workload.trains, bool),
        "the workload needs a method step(self, batch, trainer)": workload.step is Workload.step,
    }
    for problem, present in problems.items():
        if present:
            raise BadInputError(f"{path}: {problem}.")
    return Description(
        unit=str(workload.unit),
        batch={size: batch[size] for size in SIZES},
        precision=workload.default_precision,
        reads=workload.reads,
        summary=(workload.__doc__ or "").strip().partition("\n")[0],
        splits="exactly" if workload.splits_exactly else "inexactly",
        has_tensor_parallel_plan=workload.trains
        and workload.tensor_parallel_plan is not Workload.tensor_parallel_plan,
        trains=workload.trains,
    )
