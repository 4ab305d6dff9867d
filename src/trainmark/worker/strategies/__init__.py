"""Ways of exchanging gradients between ranks."""

from __future__ import annotations

from pathlib import Path

from ..plugins import load_class
from ..protocol import Spec, is_file_name
from .base import NoExchange, Strategy
from .ddp import CompressedDataParallel, DataParallel
from .fsdp import FullySharded
from .horovod import Adasum, CompressedAdasum, CompressedHorovod, Horovod
from .priority import DensePriority, Layerwise, Priority

STRATEGIES: dict[str, type[Strategy]] = {
    "ddp": DataParallel,
    "ddp-fp16": CompressedDataParallel,
    "fsdp": FullySharded,
    "horovod": Horovod,
    "horovod-fp16": CompressedHorovod,
    "horovod-adasum": Adasum,
    "horovod-adasum-fp16": CompressedAdasum,
    "layerwise": Layerwise,
    "priority": Priority,
    "priority-dense": DensePriority,
    "none": NoExchange,
}


def load(definition: str, digest: str | None = None) -> type[Strategy]:
    """Return the strategy class for a built-in name, or for the path of a user's file."""
    if is_file_name(definition):
        return load_class(Path(definition), Strategy, digest)
    return STRATEGIES[definition]


def choose(spec: Spec) -> type[Strategy] | None:
    """Return the strategy class of a trial, or None if it exchanges nothing."""
    if spec.layout and spec.ranks > 1:
        from .layout.strategy import LaidOut  # older releases of PyTorch lack what it imports

        return LaidOut
    return load(spec.strategy, spec.strategy_digest) if spec.ranks > 1 or spec.uses_horovod else None
