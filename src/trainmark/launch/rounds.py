"""Runs every trial of a run that has no ending yet."""

import time
from collections.abc import Collection, Sequence
from typing import Protocol

from trainmark.analysis.results import is_dropped
from trainmark.launch.fleet import Fleet
from trainmark.launch.jobs import drive
from trainmark.launch.networks import Networks
from trainmark.launch.signals import StoppedError
from trainmark.launch.trials import RunningTrial
from trainmark.plan import order
from trainmark.plan.cases import Case
from trainmark.store.live import Use
from trainmark.store.records import Ending, Run, Setup
from trainmark.store.trials import TrialFolder

# A scheduler signals every process of a job, and the trial may die a moment before the driver hears.
_SIGNAL_SECONDS = 0.3
_SAFETY, _CLOSING_SECONDS = 1.2, 5.0


class Progress(Protocol):
    def say(self, message: str) -> None: ...

    def begin(self, label: str, round_number: int, done: int, total: int, seconds_left: float) -> None: ...

    def end(self, case: Case, ending: Ending, rate: float | None) -> None: ...


class Rounds:
    def __init__(self, run: Run, setup: Setup, hosts: Collection[str]) -> None:
        """Cases of other hosts than these, which only --each-host has, are left for another time."""
        self._setup, self._plan = setup, run.manifest.plan
        self._endings = {
            case.id: {trial.round: trial.ending for trial in run.trials.get(case.id, [])}
            for case in setup.cases
        }
        self._done = sum(map(len, self._endings.values()))
        self._networks: Networks = {}
        reachable = {None, *hosts}
        self._queue = [
            (
                number,
                [
                    case
                    for case in together
                    if case.axes.host in reachable and number not in self._endings[case.id]
                ],
            )
            for number in range(1, setup.timing.rounds + 1)
            for together in order.shuffled(setup.cases, self._plan.seed, number)
        ]
        self._drop({case.id for case in setup.cases if self._is_dropped(case)})

    @property
    def trials_left(self) -> list[tuple[Case, int]]:
        return [(case, number) for number, together in self._queue for case in together]

    def _is_dropped(self, case: Case) -> bool:
        return is_dropped([ending.status for _, ending in sorted(self._endings[case.id].items())])

    def _drop(self, ids: set[str]) -> None:
        kept = (
            (number, [case for case in together if case.id not in ids]) for number, together in self._queue
        )
        self._queue = [(number, together) for number, together in kept if together]

    def _expected_seconds(self, together: Sequence[Case]) -> float:
        lasts = [next(reversed(self._endings[case.id].values()), None) for case in together]
        seen = [last.seconds for last in lasts if last and last.status == "ok"]
        return max(seen, default=order.expected_seconds(self._setup.timing, self._setup.size))

    def _run_together(
        self, number: int, together: Sequence[Case], fleet: Fleet, leg: int, progress: Progress
    ) -> None:
        setup = self._setup
        nodes = fleet.nodes(
            fleet.workshop.cluster.home(together[0].axes), setup.device, self._plan.ranks_per_node
        )
        running = []
        for case in together:
            network = self._networks.get((case.id, number))
            running.append(RunningTrial(case, number, setup, self._plan, fleet, nodes, network))

        def finish(trial: RunningTrial) -> None:
            ending, rate = trial.finish(leg)
            self._endings[trial.case.id][number] = ending
            self._done += 1
            progress.end(trial.case, ending, rate)

        trials = {trial.job: trial for trial in running if trial.job}
        for job in list(trials)[:1]:
            job.on_use = lambda fields: fleet.workshop.live.add_use(Use(**fields))
        drive(list(trials), fleet.workshop.tick, on_success=lambda job: finish(trials[job]))
        if any(job.failure for job in trials):
            time.sleep(_SIGNAL_SECONDS)
            fleet.workshop.tick()
        for trial in running:
            if number not in self._endings[trial.case.id]:
                finish(trial)

    def run(
        self, fleet: Fleet, leg: int, deadline: float | None, networks: Networks, progress: Progress
    ) -> None:
        self._networks = networks
        while self._queue:
            fleet.workshop.tick()
            number, together = self._queue[0]
            needed = _SAFETY * self._expected_seconds(together) + _CLOSING_SECONDS
            if deadline is not None and (left := deadline - time.time()) < needed:
                raise StoppedError(
                    f"Stopped, as the allocation ends in {max(0, left):.0f} s "
                    f"and the next trial needs {needed:.0f} s"
                )
            seconds_left = sum(self._expected_seconds(cases) for _, cases in self._queue)
            label = (
                together[0].id if len(together) == 1 else f"{together[0].workload} on {len(together)} hosts"
            )
            total, workshop = self._done + len(self.trials_left), fleet.workshop
            progress.begin(label, number, self._done, total, seconds_left)
            workshop.live.update(
                doing=f"round {number} of {label}",
                trial=TrialFolder(workshop.folder, together[0], number).relative,
                done=self._done,
                total=total,
                finish_at=time.time() + seconds_left,
            )
            self._run_together(number, together, fleet, leg, progress)
            del self._queue[0]
            if dropped := {case.id for case in together if self._is_dropped(case)}:
                self._drop(dropped)
