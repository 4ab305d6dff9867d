"""What another program's output says of one of its runs. Whatever it does not say is None."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trainmark.worker.status import Status

UNNAMED_UNITS = ("items", "samples")
NCCL_TESTS = "nccl-tests"
RUNS = "runs"  # the unit of a log that has a time to train and no throughput
SAME_TOTAL = 0.002  # the workers of one job state totals that lie this close
# How a format's readings make one rate.
METHODS: dict[str, Callable[[Sequence[float]], float]] = {
    "median": statistics.median,
    "mean": statistics.fmean,
    "harmonic mean": statistics.harmonic_mean,
    "last": lambda values: values[-1],
}


@dataclass(frozen=True)
class Observation:
    """One run of another program, as read from its output."""

    tool: str
    source: str
    line: int  # at which the run begins
    status: str = Status.OK
    reason: str | None = None
    cut_short: bool = False
    workload: str | None = None
    batch: int | None = None  # of each rank
    ranks: int | None = None
    copies: int = 1
    precision: str | None = None
    framework: str | None = None
    strategy: str | None = None
    data: str | None = None
    stack: str | None = None
    device: str | None = None  # "CPU" or "GPU"
    device_model: str | None = None
    host: str | None = None
    started: str | None = None
    weight: float = 0.0
    unit: str = "items"
    rate: float | None = None  # the total over its ranks
    rate_is_stated: bool = False  # by the program itself, and not made from the readings
    reported_rate: float | None = None  # what milabench makes of them: their mean without the extremes
    method: str = "median"
    reading_count: int = 0
    readings: list[tuple[int, float]] = field(default_factory=list)  # steps and rates, perhaps thinned
    counts_steps: bool = True  # otherwise the readings are only numbered
    curve_of: str = "loss"  # or "perplexity"
    curve: list[tuple[int, float | None]] = field(default_factory=list)  # None where it was not finite
    job: str | None = None  # the same for copies that ran at once
    copy: str | None = None
    copy_rates: list[float] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    copy_sources: list[str] = field(default_factory=list)  # the file of each copy
    global_batch: int | None = None
    micro_batch: int | None = None
    sequence: int | None = None
    tp: int | None = None
    pp: int | None = None
    setting: str | None = None  # what else makes it other work, such as the load on a server
    is_inference: bool = False
    metrics: dict[str, float] = field(default_factory=dict)  # beside the rate
    metric_units: dict[str, str] = field(default_factory=dict)  # where the log adds to a metric's own unit
    basis: str | None = None  # how the rate was made, if not simply as stated or from the readings
    fingerprint: str | None = None  # "text" or "json", then figures that both forms of one run share


def is_rate(value: float) -> bool:
    """Return whether a value can be a rate. The bounds keep sums and ratios of rates finite."""
    return 1e-15 < value < 1e30


def joined(copies: Sequence[Observation]) -> Observation:
    """Combine copies that ran at once. The rate is their mean, and the readings are the first copy's.

    If a copy has no rate, the result is based on that copy and has no rate either.
    """
    if len(copies) == 1:
        return copies[0]
    failed = next((copy for copy in copies if copy.rate is None), None)
    rates = [] if failed else [copy.rate for copy in copies if copy.rate]
    return dataclasses.replace(
        failed or copies[0],
        rate=statistics.fmean(rates) if rates else None,
        reported_rate=None,
        metrics={
            name: statistics.fmean(copy.metrics[name] for copy in copies)
            for name in copies[0].metrics
            if all(name in copy.metrics for copy in copies)
        },
        copies=len(copies),
        copy_rates=rates,
        copy_sources=[copy.source for copy in copies],
        remarks=list(dict.fromkeys(remark for copy in copies for remark in copy.remarks)),
        cut_short=any(copy.cut_short for copy in copies),
    )
