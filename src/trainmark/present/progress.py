"""Progress on standard error: a live bar on a terminal, plain lines in a batch log."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainmark.plan.cases import Case
from trainmark.present.document import duration, number, plain
from trainmark.store.records import TrialOutcome

_LINE_SECONDS = 10.0
_LATEST_LINES = 8


def time_left(estimate_seconds: float, seconds_after: float) -> str:
    """Return the time left in words. Running trials that are late do not shorten the ones after them."""
    if estimate_seconds >= seconds_after:
        return f"about {duration(max(1.0, estimate_seconds))} left"
    return f"over {duration(seconds_after)} left" if seconds_after >= 1 else "taking longer than estimated"


class PlainProgress:
    """Prints a line on standard error for each trial that ends."""

    def __init__(self) -> None:
        self._label, self._round, self._done, self._total = "", 0, 0, 0
        self._finish_at = self._seconds_after = 0.0

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end the run
            print(plain(message), file=sys.stderr, flush=True)

    def begin(self, label: str, round_number: int, done: int, total: int) -> None:
        self._label, self._round, self._done, self._total = label, round_number, done, total

    def expect(self, seconds_running: float, seconds_after: float) -> None:
        self._finish_at = time.monotonic() + seconds_running + seconds_after
        self._seconds_after = seconds_after

    def _line(self, case: Case, outcome: TrialOutcome, rate: float | None) -> str:
        self._done += 1
        result = f"{number(rate)} {case.definition.unit}/s" if rate else f"{outcome.status}: {outcome.reason}"
        return f"[{self._done}/{self._total}] round {self._round} {case.id}: {result}"

    def end(self, case: Case, outcome: TrialOutcome, rate: float | None) -> None:
        line = self._line(case, outcome, rate)
        seconds = self._seconds_after
        self.say(f"{line} ({time_left(seconds, seconds)})" if seconds else line)

    def close(self) -> None:
        pass


class QuietProgress(PlainProgress):
    """Prints nothing."""

    def say(self, message: str) -> None:
        pass


class LiveProgress(PlainProgress):
    """Draws a progress bar on a terminal, below the latest rates. Only the lines of failures stay."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: tuple[str, ...] = ()
        # Once a second: drawing takes CPU time from the trial.
        self._live = Live(
            console=Console(stderr=True), get_renderable=self._draw, refresh_per_second=1, transient=True
        )

    def _draw(self) -> Group:
        row = Table.grid(padding=(0, 2))
        row.add_row(
            ProgressBar(total=self._total, completed=self._done, width=16),
            Text(f"{self._done}/{self._total}"),
            Text(time_left(self._finish_at - time.monotonic(), self._seconds_after), style="bold"),
            Text(f"round {self._round} {self._label}", overflow="ellipsis"),
        )
        return Group(*(Text(line, no_wrap=True, overflow="ellipsis") for line in self._latest), row)

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self._live.console.print(Text(plain(message)), soft_wrap=True)

    def begin(self, label: str, round_number: int, done: int, total: int) -> None:
        super().begin(label, round_number, done, total)
        self._live.start()

    def end(self, case: Case, outcome: TrialOutcome, rate: float | None) -> None:
        line = self._line(case, outcome, rate)
        if rate:
            self._latest = (*self._latest, plain(line))[-_LATEST_LINES:]
        else:
            self.say(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()


def can_draw() -> bool:
    """Return whether standard error is a terminal that can show a progress bar."""
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def make_progress() -> PlainProgress:
    """Return a live bar on a terminal, and plain lines elsewhere."""
    return LiveProgress() if can_draw() else PlainProgress()


@contextlib.contextmanager
def image_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the number of images done and the total.

    It draws a bar on a terminal. Elsewhere it prints a line from time to time.
    """
    if can_draw():
        columns = (BarColumn(), MofNCompleteColumn(), "images", TimeRemainingColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    last_printed = -_LINE_SECONDS

    def say(done: int, total: int) -> None:
        nonlocal last_printed
        if done == total or time.monotonic() - last_printed >= _LINE_SECONDS:
            print(f"{done:,} of {total:,} images", file=sys.stderr, flush=True)
            last_printed = time.monotonic()

    yield say
