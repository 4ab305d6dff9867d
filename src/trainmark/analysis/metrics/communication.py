"""What a distributed case sent, how long it waited, and how near it came to the bound."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainmark.analysis import stats
from trainmark.analysis.finding import Finding, if_above
from trainmark.analysis.stats import Estimate
from trainmark.plan.cases import Case
from trainmark.store.records import Trial
from trainmark.worker.protocol import CommunicationStats

CLOSE_SHARE = 0.1  # computing and sending within this of each other both limit a step
MAX_WAITING = 0.15  # of a step, if computing is to be called its limit
_MAX_UNEXPLAINED = 1 / 3  # of a step, after both computing and sending
_MIN_SHAPED_SHARE = 0.8


@dataclass(frozen=True)
class Communication:
    """The communication cost of one step on one rank. Each time is a median over the rounds."""

    trains_one_model: bool
    gradient_bytes: int
    bytes_per_step: float
    link_bits_per_second: Estimate
    step_seconds: Estimate
    # For its bytes at the link's rate. A layout has none, as its groups of ranks use different links.
    sending_seconds: Estimate | None
    # These need a step that exchanges nothing, which not every stack can time under every strategy.
    compute_seconds: Estimate | None
    wait_seconds: Estimate | None
    share_of_bound: Estimate | None
    limit: str | None  # "network", "compute", "both" or "waiting". None if the rounds cannot tell
    tables_by_rows: tuple[str, ...] = ()  # embeddings that every round sent by rows


def _exchanges(trial: Trial) -> list[CommunicationStats]:
    return [measurement.exchange for measurement in trial.measurements if measurement.exchange]


def tables_by_rows(exchange: CommunicationStats) -> dict[str, int]:
    """Return the size in bytes of each embedding table of which only the rows looked up were sent."""
    return {
        f"{part}.{name}": size
        for part, details in exchange.details.items()
        for name, size in details.get("tables_by_rows", {}).items()
    }


def _limit(timed: Sequence[tuple[float, float, float]]) -> str | None:
    """Return what the intervals show to limit a step, from each round's step, computing and sending times.

    The time to send says nothing about latency or about the processor time of the exchange. So a verdict must
    also agree with the time that the step really waited.
    """
    excess = [send / solo - 1 for _, solo, send in timed]
    waiting = [1 - solo / step for step, solo, _ in timed]
    if stats.is_above([1 - (solo + send) / step for step, solo, send in timed], _MAX_UNEXPLAINED):
        return "waiting"
    if stats.is_above(excess, CLOSE_SHARE) and stats.is_above(waiting, 0.0):
        return "network"
    if stats.is_above(excess, -CLOSE_SHARE) and stats.is_below(excess, CLOSE_SHARE):
        return "both"
    if stats.is_below(excess, -CLOSE_SHARE) and stats.is_below(waiting, MAX_WAITING):
        return "compute"
    return "waiting" if stats.is_above(waiting, MAX_WAITING) else None


def summarise(trials: Sequence[Trial], *, has_layout: bool = False) -> Communication | None:
    """Return a case's communication cost, or None if any trial did not record it."""
    if not trials or not all(map(_exchanges, trials)):
        return None
    sent = [statistics.fmean(exchange.bytes_per_step for exchange in _exchanges(trial)) for trial in trials]
    rates = [_exchanges(trial)[0].link.bytes_per_second for trial in trials]
    sending = [size / rate for size, rate in zip(sent, rates, strict=True)]
    steps = [
        max(measurement.window.seconds / measurement.window.steps for measurement in trial.measurements)
        for trial in trials
    ]
    solo_steps = [
        max(measurement.solo_step_seconds or 0.0 for measurement in trial.measurements) for trial in trials
    ]
    compute = wait = share = limit = None
    if timed := [
        (step, solo, send) for step, solo, send in zip(steps, solo_steps, sending, strict=True) if solo
    ]:
        compute = stats.median([solo for _, solo, _ in timed])
        wait = stats.median([max(0.0, step - solo) for step, solo, _ in timed])
        share = stats.median([max(solo, send) / step for step, solo, send in timed])
        limit = _limit(timed)
    first = _exchanges(trials[0])[0]
    tables = [tables_by_rows(_exchanges(trial)[0]) for trial in trials]
    return Communication(
        trains_one_model=first.trains_one_model,
        gradient_bytes=first.gradient_bytes,
        bytes_per_step=statistics.median(sent),
        link_bits_per_second=stats.median(rates).times(8),
        step_seconds=stats.median(steps),
        sending_seconds=None if has_layout else stats.median(sending),
        compute_seconds=compute,
        wait_seconds=wait,
        share_of_bound=share,
        limit=limit,
        tables_by_rows=tuple(name for name in tables[0] if all(name in other for other in tables)),
    )


def findings(case: Case, communication: Communication | None, trials: Sequence[Trial]) -> Iterator[Finding]:
    """Yield each warning about a case's communication."""
    if case.axes.ranks == 1 and "strategy" in case.varied:
        yield Finding(
            "one rank", "A single rank does not communicate, so the strategy makes no difference to it."
        )
    if communication is None:
        return
    if not communication.trains_one_model:
        yield Finding(
            "separate models",
            "The ranks did not train one model. "
            "This rate is an upper bound for the other strategies, not a way to train.",
        )
    if any(part.get("overlaps_forward") is False for part in _exchanges(trials[0])[0].details.values()):
        yield Finding(
            "no overlap",
            "Clipping by the global norm needs every gradient before any update, "
            "so communication could not overlap the next forward pass.",
        )
    if shaped := case.link_bits_per_second:
        yield from if_above(
            [1 - 8 * _exchanges(trial)[0].link.bytes_per_second / shaped for trial in trials],
            1 - _MIN_SHAPED_SHARE,
            "slow link",
            f"An all-reduce reached under {_MIN_SHAPED_SHARE:.0%} of the link's {case.axes.link_rate}.",
            "This machine's CPUs may be too slow or too busy to fill it.",
        )
