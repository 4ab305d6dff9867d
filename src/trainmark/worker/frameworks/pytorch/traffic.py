"""The bytes that a rank must send for a collective, as a ring does it, on average over the ranks."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ...link import all_reduce_bytes

# Of the operator's first argument, which is its result.
_SHARES: dict[str, Callable[[int], float]] = {
    "allreduce": lambda ranks: all_reduce_bytes(1, ranks),
    "reduce_scatter": lambda ranks: ranks - 1,
    **dict.fromkeys(("allgather", "alltoall", "broadcast", "reduce"), lambda ranks: (ranks - 1) / ranks),
    "send": lambda ranks: 1,
}


def _bytes(value: Any) -> int:
    return value.numel() * value.element_size() if isinstance(value, Tensor) else sum(map(_bytes, value))


def _ranks(args: Any) -> int:
    with contextlib.suppress(AttributeError, RuntimeError, StopIteration):  # older releases hide the group
        boxed = next(one for one in args if isinstance(one, torch.ScriptObject))
        return dist.ProcessGroup.unbox(boxed).size()
    return dist.get_world_size()


def sent_bytes(name: str, args: Any) -> float:
    """For an operator of the namespace c10d."""
    share = next((share for kind, share in _SHARES.items() if name.lstrip("_").startswith(kind)), None)
    if "reduce_scatter" in name and dist.get_backend() == "gloo":  # which all-reduces the whole input
        return all_reduce_bytes(_bytes(args[1]), _ranks(args))
    return share(_ranks(args)) * _bytes(args[0]) if share else 0.0
