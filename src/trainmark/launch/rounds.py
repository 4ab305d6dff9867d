"""Runs every trial of a run that has no ending yet."""

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from trainmark.analysis.results import is_dropped
from trainmark.launch.jobs import drive
from trainmark.launch.trials import RunningTrial, make_spec
from trainmark.launch.workshop import Workshop
from trainmark.plan import order
from trainmark.plan.cases import GENERATED, Case
from trainmark.plan.placement import Node
from trainmark.store.records import Ending, Run, Setup
from trainmark.worker.protocol import Source

# A scheduler signals every process of a job, and the trial may die a moment before the driver hears.
_SIGNAL_SECONDS = 0.3


class Progress(Protocol):
    def say(self, message: str) -> None: ...

    def begin(self, label: str, round_number: int, done: int, total: int, seconds_left: float) -> None: ...

    def end(self, case: Case, ending: Ending, rate: float | None) -> None: ...


class Rounds:
    def __init__(self, run: Run, setup: Setup) -> None:
        self._setup, self._seed = setup, run.manifest.plan.seed
        self._endings = {
            case.id: {trial.round: trial.ending for trial in run.trials.get(case.id, [])}
            for case in setup.cases
        }
        self._done = sum(map(len, self._endings.values()))
        self._queue = collections.deque(
            (number, case)
            for number in range(1, setup.timing.rounds + 1)
            for case in order.shuffled(setup.cases, self._seed, number)
            if number not in self._endings[case.id] and not self._is_dropped(case)
        )

    @property
    def cases_left(self) -> list[Case]:
        return [case for _, case in self._queue]

    def _is_dropped(self, case: Case) -> bool:
        return is_dropped([ending.status for _, ending in sorted(self._endings[case.id].items())])

    def _expected_seconds(self, case: Case) -> float:
        last = next(reversed(self._endings[case.id].values()), None)
        return last.seconds if last else order.expected_seconds(self._setup.timing, self._setup.size)

    def run(
        self,
        workshop: Workshop,
        nodes: Sequence[Node],
        sources: Mapping[str, Source],
        leg: int,
        progress: Progress,
    ) -> None:
        while self._queue:
            workshop.tick()
            number, case = self._queue[0]
            seconds_left = sum(map(self._expected_seconds, self.cases_left))
            progress.begin(case.id, number, self._done, self._done + len(self._queue), seconds_left)
            reads_files = case.axes.data != GENERATED or case.definition.generates
            spec = make_spec(case, self._setup, self._seed, sources[case.axes.data] if reads_files else None)
            trial = RunningTrial(case, number, spec, nodes, workshop)
            if trial.job:
                drive([trial.job], workshop.tick)
                if trial.job.failure:
                    time.sleep(_SIGNAL_SECONDS)
                    workshop.tick()
            ending, rate = trial.finish(leg)
            self._endings[case.id][number] = ending
            self._done += 1
            self._queue.popleft()
            progress.end(case, ending, rate)
            if self._is_dropped(case):
                self._queue = collections.deque(entry for entry in self._queue if entry[1] is not case)
