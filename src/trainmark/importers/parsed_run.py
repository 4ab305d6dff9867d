"""The state of one run of another program while its output is being parsed."""

import math
from dataclasses import dataclass
from typing import Any

from trainmark.importers.series import Series
from trainmark.store.artifacts.observations import Observation, is_rate

_WILD_SPAN = 1000  # of the highest reading over the lowest


@dataclass(frozen=True)
class Failure:
    """An error or a stop that a log reports, and the run's `progress` at that point."""

    status: str  # "failed", "oom", or "stopped" from outside
    text: str
    is_fatal: bool  # a process is known to have died of it
    progress: int


class ParsedRun:
    """Collects the readings, losses and errors of one run, and turns them into an `Observation`."""

    def __init__(self, tool: str, line: int, **facts: Any) -> None:
        """Start a run at this line of the log. `facts` are fields of an `Observation`."""
        self.tool, self.line, self.facts = tool, line, facts
        self.readings, self.curve = Series(), Series()
        self.scale = 1.0  # from a reading to the total rate
        self.stated: float | None = None
        self.progress = 0  # grows with every line that shows the run is working
        self.is_finished = False
        self.has_ending = True  # its program prints a last line, so that a log without one is cut short
        self.has_gaps = False
        self.invalid: str | None = None
        self.no_rate = "it gave no rate"  # the reason, if that is so
        self.metrics: dict[str, float] = {}
        self.failure: Failure | None = None
        self.remarks: dict[str, None] = {}

    def remark(self, text: str) -> None:
        """Add a note for the report, unless it is already there."""
        self.remarks[text] = None

    def read(self, step: int, rate: float) -> None:
        """Record one throughput reading. A reading that is not a valid rate only adds a remark."""
        self.progress += 1
        if is_rate(rate):
            self.readings.add(step, rate)
        else:
            self.remark("Readings that are not positive numbers were left out.")

    def note_loss(self, step: int, loss: float) -> None:
        """Record a loss. One that is not finite makes the run invalid."""
        self.progress += 1
        if not math.isfinite(loss):
            self.invalid = self.invalid or f"the loss was not finite (NaN or inf) at step {step}"
        if step > self.curve.last_step:
            self.curve.add(step, loss)

    def finish(self, total: float | None = None) -> None:
        """Mark the run as finished, with the total rate if the log states one."""
        self.progress += 1
        self.is_finished, self.stated = True, total

    @property
    def has_begun(self) -> bool:
        return bool(self.progress or self.failure)

    def _last_failure(self) -> Failure | None:
        """Return the error that ended the run, if any. An error followed by more progress did not."""
        return self.failure if self.failure and self.failure.progress == self.progress else None

    def _verdict(self, rate: float | None) -> tuple[str, str | None]:
        failure = self._last_failure()
        if failure and failure.status != "stopped":
            if failure.is_fatal or not self.is_finished:
                return failure.status, failure.text
            self.remark(f"An error follows the result: {failure.text}")
        if self.invalid:
            return "invalid", self.invalid
        if rate is None:
            return (
                "failed",
                f"it was stopped before any rate: {failure.text}" if failure else self.no_rate,
            )
        return ("ok", None) if is_rate(rate) else ("invalid", f"its rate is {rate:g}")

    def _remark_on_span(self) -> None:
        low, high = self.readings.bounds() or (1.0, 1.0)
        if high >= _WILD_SPAN * low > 0:
            self.remark(
                f"The readings span {int(math.log10(high / low))} orders of magnitude, from "
                f"{low * self.scale:.3g} to {high * self.scale:.3g}. Check how the program times its steps "
                "before you use this rate."
            )

    def observation(self, source: str) -> Observation:
        """Return the run's status, rate and readings as an `Observation`."""
        summary = self.readings.summary(self.facts.get("method", "median"))
        rate = (summary and summary * self.scale) if self.stated is None else self.stated
        status, reason = self._verdict(rate)
        if status == "ok":
            self._remark_on_span()
        lacks_end = not self.is_finished and (self.has_ending or self._last_failure() is not None)
        has_died = (failure := self._last_failure()) is not None and failure.status != "stopped"
        return Observation(
            self.tool,
            source,
            self.line,
            status,
            reason,
            cut_short=self.has_gaps or (lacks_end and not has_died),
            rate=rate if status == "ok" else None,
            rate_is_stated=self.stated is not None,
            reading_count=self.readings.count,
            readings=[(step, value * self.scale) for step, value in self.readings.points()],
            curve=[(step, value if math.isfinite(value) else None) for step, value in self.curve.points()],
            metrics={
                name: value for name, value in self.metrics.items() if status == "ok" and math.isfinite(value)
            },
            remarks=list(self.remarks),
            **self.facts,
        )
