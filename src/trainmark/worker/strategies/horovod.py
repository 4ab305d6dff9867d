"""Horovod, in a stack that has it. Its ranks find each other through the launcher that started them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..protocol import UnsupportedError
from ..workload import Part


def _horovod() -> Any:
    try:
        import horovod.torch as hvd
    except ImportError as error:
        raise UnsupportedError(
            f"this stack has no Horovod ({error}); name one that has with --python"
        ) from error
    return hvd


class HorovodPeers:
    backend = "horovod"

    def __init__(self) -> None:
        _horovod().init()

    def gather(self, value: Any) -> list[Any]:
        mine = torch.tensor(list(json.dumps(value).encode() + b"\n"), dtype=torch.uint8)
        return [json.loads(line) for line in _horovod().allgather(mine).numpy().tobytes().splitlines()]

    def close(self) -> None:
        _horovod().shutdown()  # MPI takes a rank that leaves without this for a crash


@dataclass(frozen=True)
class Horovod:
    compress: bool
    adasum: bool

    def wrap(self, part: Part) -> nn.Module:
        _horovod().broadcast_parameters(part.module.state_dict(), root_rank=0)
        return part.module

    def wrap_optimizer(self, part: Part, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        hvd = _horovod()
        wrapped: torch.optim.Optimizer = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=[named for named in part.module.named_parameters() if named[1].requires_grad],
            compression=hvd.Compression.fp16 if self.compress else hvd.Compression.none,
            op=hvd.Adasum if self.adasum else hvd.Average,
        )
        return wrapped
