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
from ..protocol import Spec
from . import cpu
from .amd import AmdCards
from .nvidia import NvidiaCards
from .records import Reading, Sample

INTERVAL_SECONDS, _LONGEST_INTERVAL_SECONDS = 0.25, 30.0
_SAMPLES_IN_A_LONG_WINDOW, _INTERVAL_TO_AN_ACCURACY_SECONDS = 500, 2.0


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


def sample_for_ever(pids: Sequence[int], spec: Spec, fd: int) -> NoReturn:
    """At even intervals, so that a mean over samples is a mean over time."""
    sampler = Sampler(pids, has_accelerators=spec.device != "cpu")
    interval = max(INTERVAL_SECONDS, spec.window_seconds / _SAMPLES_IN_A_LONG_WINDOW)
    interval = (
        _INTERVAL_TO_AN_ACCURACY_SECONDS if spec.tests_accuracy else min(interval, _LONGEST_INTERVAL_SECONDS)
    )
    with os.fdopen(fd, "w", buffering=1, encoding="utf-8") as pipe:
        while True:
            pipe.write(json.dumps(dataclasses.asdict(sampler.sample())) + "\n")
            time.sleep(interval)


def parse_sample(fields: dict[str, Any]) -> Sample:
    return Sample(**{**fields, "devices": [Reading(**one) for one in fields["devices"]]})
