"""How long an inference case took to answer one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis import stats
from trainmark.analysis.metrics import step_times
from trainmark.analysis.stats import Estimate
from trainmark.plan.cases import Case
from trainmark.store.records import Trial

# With fewer steps in a window, such a percentile would only repeat the longest step.
MIN_STEPS_FOR_P90, MIN_STEPS_FOR_P99 = 10, 100


@dataclass(frozen=True)
class Latency:
    """The time from asking for a batch to having its result, on the slowest process.

    Each figure is found in every round, and is then the median over the rounds.
    """

    p50_seconds: Estimate
    p90_seconds: Estimate | None
    p99_seconds: Estimate | None
    max_seconds: Estimate
    steps: int  # in the window that had the fewest


def summarise(case: Case, trials: Sequence[Trial]) -> Latency | None:
    """Return an inference case's latency, or None unless every round recorded its step times."""
    windows = [measurement.window for trial in trials for measurement in trial.measurements]
    if not (case.definition.is_inference and all(window.step_times for window in windows)):
        return None
    steps = min(window.steps for window in windows)

    def over_rounds(statistic: str) -> Estimate:
        return stats.median([step_times.trial_seconds(trial, statistic) or 0.0 for trial in trials])

    return Latency(
        over_rounds("p50"),
        over_rounds("p90") if steps >= MIN_STEPS_FOR_P90 else None,
        over_rounds("p99") if steps >= MIN_STEPS_FOR_P99 else None,
        over_rounds("max"),
        steps,
    )
