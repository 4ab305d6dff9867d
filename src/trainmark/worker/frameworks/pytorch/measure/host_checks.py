"""Checks whether a host computes the same results as its peers, and how fast its link is."""

from __future__ import annotations

import hashlib
import os
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional as F

from ....protocol import Bandwidth, Fingerprints, RankPlacement, Rendezvous, Spec
from .. import devices
from ..process_group import TorchPeers
from ..streams import Clock

_MESSAGE_BYTES = {"full": 2**28, "small": 2**23, "tiny": 2**21}
_ACCELERATOR_WORK = (4096, 32)  # the side of the matrices, and the length of the chain
_MIN_REPEATS, _MIN_SECONDS = 3, 0.5


def _fingerprint(device: torch.device) -> str:
    """Return a hash of chained matmuls and convolutions, in which one wrong bit spreads to the result."""
    on_cpu = device.type == "cpu"
    side, repeats = (256, 4) if on_cpu else _ACCELERATOR_WORK
    generator, digest = np.random.default_rng(0), hashlib.sha256()
    weights = (
        torch.from_numpy(generator.standard_normal((side, side), np.float32) * 2 / side**0.5)
        .float()
        .to(device)
    )
    kernel = torch.from_numpy(generator.standard_normal((16, 16, 3, 3), np.float32) / 12).to(device)
    for dtype in (torch.float32,) if on_cpu else (torch.float32, torch.float16):  # tensor cores too
        x = weights.to(dtype)
        for _ in range(repeats):
            x = torch.tanh(torch.matmul(x, weights.to(dtype)))
            x = F.conv2d(x.view(1, 16, side // 4, side // 4), kernel.to(dtype), padding=1).reshape(side, side)
        digest.update(x.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def fingerprints(kind: str) -> Fingerprints:
    """Return, for each device of this kind, a hash of the result of a fixed computation."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)  # the order of a sum must not depend on a host's cores
    local_devices = [devices.make(kind, index) for index in range(devices.count(kind))]
    return Fingerprints({devices.identify(device).id: _fingerprint(device) for device in local_devices})


def allreduce(
    spec: Spec, placement: RankPlacement, rendezvous: Rendezvous, listener: int | None
) -> Bandwidth:
    """Return the bytes per second of a large all-reduce: the message size over the median time."""
    device = devices.make(spec.device, placement.device_index)
    devices.configure(device, "fp32", threads=1)
    peers, clock = TorchPeers(spec, placement, device, rendezvous, listener), Clock(device)
    message = torch.zeros(_MESSAGE_BYTES[spec.size] // 4, device=device)
    dist.all_reduce(message)  # the first one opens the connections
    seconds: list[float] = []
    while not all(peers.gather(len(seconds) >= _MIN_REPEATS and sum(seconds) >= _MIN_SECONDS)):
        start = time.perf_counter()
        dist.all_reduce(message)
        clock.synchronize()
        seconds.append(time.perf_counter() - start)
    peers.leave()
    return Bandwidth(_MESSAGE_BYTES[spec.size] / statistics.median(seconds))
