"""Builds a workload from its seed, and finds the parts and other attributes that it has set."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ... import plugins
from ...protocol import RankPlacement, Spec, UnsupportedError
from ...workload import Part, Workload
from . import compat


def seed_everything(seed: int) -> None:
    """Seed the random number generators of Python, NumPy and PyTorch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def build(spec: Spec, placement: RankPlacement, device: torch.device) -> Workload:
    """Load the workload's class, create the workload and call its `build()` with the run's seed."""
    if spec.layout or (spec.forward_only and spec.architecture):
        compat.require_layouts()
    if spec.layout and spec.precision == "fp16":
        raise UnsupportedError("a large language model or a layout cannot train in fp16; use bf16")
    workload = plugins.load(spec.definition, spec.definition_digest)(spec, placement, device)
    seed_everything(spec.seed)
    workload.build()
    return workload


def attributes(workload: Workload) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each attribute, or of each member if it is a list, tuple or dict."""
    for name, value in vars(workload).items():
        if isinstance(value, (list, tuple, dict)):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key}]", member) for key, member in members)
        else:
            yield name, value


def find_parts(workload: Workload) -> dict[Part, str]:
    """Return each `Part` of the workload with the name of the attribute that holds it."""
    return {value: name for name, value in attributes(workload) if isinstance(value, Part)}


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode for the length of the context.

    Afterwards each layer gets back the mode that it had, which can differ from the module's.
    """
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
