"""The trials of a run that have no outcome yet, in their order, and how long they should take.

What is asked between two trials takes a time that does not grow with the number of trials left.
"""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trainmark.analysis.results import is_dropped
from trainmark.plan import order
from trainmark.plan.cases import Case
from trainmark.store.records import Run, Setup, TrialOutcome, TrialOutline
from trainmark.worker.status import Status


@dataclass(eq=False)
class _Group:
    """What is left of a group of cases that run at once."""

    cases: list[Case]
    known_seconds: float = 0.0  # of the rounds in which a case is due that has had a trial
    unknown_rounds: int = 0  # the others in which a case is due


class Rounds:
    """The queue of a run's remaining trials, shuffled within each round."""

    def __init__(self, run: Run, setup: Setup, hosts: Collection[str]) -> None:
        """Queue the trials that have no outcome.

        With --each-host, the cases of hosts that are not in `hosts` are left for a later start.
        """
        self._setup, reachable = setup, {None, *hosts}
        self._compared = collections.Counter((case.compared_as, case.axes.host) for case in setup.cases)
        self._statuses: dict[str, dict[int, str]] = {case.id: {} for case in setup.cases}
        self._last: dict[str, tuple[float, bool]] = {}  # a case's last trial's seconds, and if it was ok
        self._ok_seconds, self._ok_cases = 0.0, 0  # the sum and the count of those that were
        self._due = {
            case.id: set(range(1, setup.timing.rounds + 1) if case.axes.host in reachable else ())
            for case in setup.cases
        }
        self.done, self.left = 0, sum(map(len, self._due.values()))
        groups = [_Group(together) for together in order.across_hosts(setup.cases)]
        self._group_of = {case.id: group for group in groups for case in group.cases}
        self._changed = set(groups)  # whose times are out of date
        self._known_seconds, self._unknown_rounds = 0.0, 0  # the sums over the groups
        outlines = run.outlines
        for case in setup.cases:
            for trial in outlines.get(case.id, []):
                self._record(case, trial.round, trial)
            self._drop_if_hopeless(case)
        firsts = [group.cases[0] for group in groups]
        self._queue = collections.deque(
            (number, self._group_of[first.id])
            for number in range(1, setup.timing.rounds + 1)
            for [first] in order.shuffled(firsts, run.manifest.plan.seed, number)
        )

    def _upcoming(self) -> Iterator[tuple[int, list[Case]]]:
        for number, group in self._queue:
            if together := self._due_in(number, group):
                yield number, together

    def _due_in(self, number: int, group: _Group) -> list[Case]:
        return [case for case in group.cases if number in self._due[case.id]]

    @property
    def trials_left(self) -> list[tuple[Case, int]]:
        return [(case, number) for number, together in self._upcoming() for case in together]

    def _known(self, together: Sequence[Case]) -> float | None:
        """Return the longest of these cases' last trials, or None if none of them has had one."""
        return max((self._last[case.id][0] for case in together if case.id in self._last), default=None)

    def _update_times(self, group: _Group) -> None:
        due: dict[int, list[Case]] = collections.defaultdict(list)
        for case in group.cases:
            for number in self._due[case.id]:
                due[number].append(case)
        times = [*map(self._known, due.values())]
        known, unknown = sum(filter(None, times)), times.count(None)
        self._known_seconds += known - group.known_seconds
        self._unknown_rounds += unknown - group.unknown_rounds
        group.known_seconds, group.unknown_rounds = known, unknown

    def seconds_left(self, number: int, running: Sequence[Sequence[Case]]) -> tuple[float, float]:
        """Return how long these trials of this round should take, and how long all those after them.

        A case should take as long as its last trial, whatever the outcome. One that has had none should take
        as long as the others did on average.
        """
        while self._changed:
            self._update_times(self._changed.pop())
        estimate = order.expected_seconds(self._setup.timing, self._setup.size)
        usual = self._ok_seconds / self._ok_cases if self._ok_cases else estimate

        def seconds(together: Sequence[Case]) -> float:
            return usual if (known := self._known(together)) is None else known

        begun = [*filter(None, (self._due_in(number, self._group_of[cases[0].id]) for cases in running))]
        later = self._known_seconds + usual * self._unknown_rounds - sum(map(seconds, begun))
        return sum(map(seconds, running)), later if self.left > sum(map(len, begun)) else 0.0

    def next_up(self) -> tuple[int, list[list[Case]]] | None:
        """Return the next round number and the next cases that are compared, or None if no trial is left.

        The cases are in groups that run at once.
        """
        while self._queue and not self._due_in(*self._queue[0]):
            self._queue.popleft()
        runs = itertools.groupby(self._upcoming(), lambda entry: (entry[0], entry[1][0].compared_as))
        return next(((number, [together for _, together in run]) for (number, _), run in runs), None)

    def is_compared(self, case: Case) -> bool:
        """Return whether the run has a case to compare this one with, on the same host."""
        return self._compared[case.compared_as, case.axes.host] > 1

    def expected_seconds(self, together: Sequence[Case]) -> float:
        """Return how long these cases should take at once, from their last trials or else an estimate."""
        last_trials = (self._last[case.id] for case in together if case.id in self._last)
        durations = [seconds for seconds, is_ok in last_trials if is_ok]
        return max(durations, default=order.expected_seconds(self._setup.timing, self._setup.size))

    def _record(self, case: Case, number: int, outcome: TrialOutcome | TrialOutline) -> None:
        seconds_before, was_ok = self._last.get(case.id, (0.0, False))
        is_ok = outcome.status == Status.OK
        self._last[case.id] = outcome.seconds, is_ok
        self._ok_seconds += outcome.seconds * is_ok - seconds_before * was_ok
        self._ok_cases += is_ok - was_ok
        self._statuses[case.id][number] = outcome.status
        self.done += 1
        self.left -= number in self._due[case.id]
        self._due[case.id].discard(number)
        self._changed.add(self._group_of[case.id])

    def _drop_if_hopeless(self, case: Case) -> None:
        if is_dropped([status for _, status in sorted(self._statuses[case.id].items())]):
            self.left -= len(self._due[case.id])
            self._due[case.id].clear()

    def note(self, case: Case, number: int, outcome: TrialOutcome) -> None:
        """Record a trial's outcome, and drop its case from later rounds if the outcomes call for that."""
        self._record(case, number, outcome)
        self._drop_if_hopeless(case)
