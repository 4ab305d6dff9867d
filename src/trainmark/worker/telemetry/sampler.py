"""A process that samples beside a trial. A driver's library that hangs or crashes takes only it along."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from ..host.machine import allowed_cpus
from . import cpu
from .amd import AmdCards
from .nvidia import NvidiaCards
from .records import Reading, Sample

INTERVAL_SECONDS = 0.25
_SLOWING, _LONGEST_INTERVAL_SECONDS = 240, 30.0  # a long trial is sampled less and less often


class Sampler:
    def __init__(self, pids: Sequence[int], has_accelerators: bool) -> None:
        self._pids, self._cpus, self._rapl = pids, allowed_cpus(), cpu.Rapl()
        self._cards: list[NvidiaCards | AmdCards] = []
        for kind in (NvidiaCards, AmdCards) if has_accelerators else ():
            with contextlib.suppress(Exception):
                self._cards.append(kind())

    def sample(self) -> Sample:
        devices = [reading for cards in self._cards for reading in cards.read()]
        own = [cpu.tree_seconds(pid) for pid in self._pids]
        trial = None if None in own else sum(filter(None, own))
        busy, joules = cpu.busy_seconds(self._cpus), self._rapl.joules()
        return Sample(time.time(), devices, busy, trial, time.process_time(), joules)


def sample_for_ever(pids: Sequence[int], has_accelerators: bool, fd: int) -> NoReturn:
    sampler, start = Sampler(pids, has_accelerators), time.monotonic()
    with os.fdopen(fd, "w", buffering=1, encoding="utf-8") as pipe:
        while True:
            pipe.write(json.dumps(dataclasses.asdict(sampler.sample())) + "\n")
            slowed = min((time.monotonic() - start) / _SLOWING, _LONGEST_INTERVAL_SECONDS)
            time.sleep(max(INTERVAL_SECONDS, slowed))


def parse_sample(fields: dict[str, Any]) -> Sample:
    return Sample(**{**fields, "devices": [Reading(**one) for one in fields["devices"]]})
