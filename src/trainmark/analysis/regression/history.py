"""Tracks each case's metric over many runs."""

import datetime
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainmark.analysis import packages
from trainmark.analysis.metrics.registry import RATE, Direction, Metric, named_metric
from trainmark.analysis.overview import make_overview
from trainmark.analysis.regression.changepoints import MIN_EARLIER_RUNS, find_alarms, find_steps
from trainmark.analysis.regression.references import Observed, readings
from trainmark.analysis.report import Report
from trainmark.errors import UserError
from trainmark.plan.cases import case_id
from trainmark.plan.files.references import DEVICES, SCORE
from trainmark.plan.options.hostlist import fold
from trainmark.store.records import FORMAT, Run, Setup
from trainmark.system import differences
from trainmark.system.differences import Difference


@dataclass(frozen=True)
class HistoryPoint:
    """A case's value in one run, or the reason that it has none."""

    run: str
    created: str
    value: float | None
    fault: str | None
    alarm: str | None
    cut_short: bool = False

    @property
    def has_failed(self) -> bool:
        return self.fault is not None and not self.fault.startswith("pending")

    @property
    def timestamp(self) -> float:
        return datetime.datetime.fromisoformat(self.created).timestamp()


@dataclass(frozen=True)
class Step:
    """A lasting change in a series, with what changed on the platform at that time."""

    run: str  # the first at the new level
    created: str
    ratio: float
    changes: list[Difference]  # since the run before it


@dataclass(frozen=True)
class Series:
    """The history of one case on one device model and suite."""

    case: str
    device: str
    suite: str
    unit: str
    points: list[HistoryPoint]
    steps: list[Step]
    verified: bool = True  # false for imported rates or an external command's

    @property
    def can_alarm(self) -> bool:
        """Whether enough earlier runs have a value for the last one to be judged."""
        return sum(bool(point.value) for point in self.points[:-1]) >= MIN_EARLIER_RUNS


@dataclass(frozen=True)
class History:
    """The result of `trainmark history`."""

    format: int
    series: list[Series]
    skipped: list[str]  # why some folders could not be read, or some cases never have the metric
    metric: str = RATE.name
    better: Direction = RATE.better

    @property
    def in_latest_run(self) -> list[Series]:
        """The series that the latest run has a point of."""

        def order(series: Series) -> tuple[float, str]:
            return series.points[-1].timestamp, series.points[-1].run

        latest = max(map(order, self.series), default=None)
        return [series for series in self.series if order(series) == latest]

    @property
    def regressions(self) -> list[Series]:
        """The series in which the latest run has an alarm for the worse, or lost a value that others had."""
        return [
            series
            for series in self.in_latest_run
            if series.points[-1].alarm == named_metric(self.metric, self.better).regressed
            or (series.points[-1].fault is not None and any(point.value for point in series.points))
        ]


@dataclass(frozen=True)
class _Sample:
    run: str
    created: str
    value: float | None
    fault: str | None
    features: dict[str, str | None]
    cut_short: bool


_SeriesKey = tuple[
    str, str, str, str, bool
]  # the case, the device, the suite, the unit, and if it is verified


@dataclass(frozen=True)
class RunSamples:
    """All that a history needs of one run."""

    run: str
    created: str
    has_begun: bool
    samples: list[tuple[_SeriesKey, _Sample]]


def _series(
    case: str,
    device: str,
    suite: str,
    unit: str,
    verified: bool,
    samples: list[_Sample],
    metric: Metric,
    count: int,
) -> Series:
    samples = sorted(
        samples, key=lambda sample: (datetime.datetime.fromisoformat(sample.created).timestamp(), sample.run)
    )
    rated = [sample for sample in samples if sample.value]
    values = [sample.value for sample in rated if sample.value]
    found = find_steps(values, count)
    verdicts = find_alarms(values, [index for index, _ in found], metric, count)
    alarms = dict(zip((sample.run for sample in rated), verdicts, strict=True))
    points = [
        HistoryPoint(
            sample.run, sample.created, sample.value, sample.fault, alarms.get(sample.run), sample.cut_short
        )
        for sample in samples
    ]
    steps = [
        Step(
            rated[position].run,
            rated[position].created,
            ratio,
            differences.between(rated[position - 1].features, rated[position].features),
        )
        for position, ratio in found
    ]
    return Series(case, device, suite, unit, points, steps, verified)


def _with_values(all_series: list[Series], metric: Metric, skipped: list[str]) -> list[Series]:
    """Return the series that ever have the metric, and add the others to `skipped`."""
    kept, lacking = [], []
    for series in all_series:
        if any(point.value for point in series.points):
            kept.append(series)
        else:
            last = series.points[-1]
            earlier = f" and {len(series.points) - 1} before it" if len(series.points) > 1 else ""
            lacking.append(f"{series.case} is left out for the run {last.run}{earlier}: {last.fault}.")
    if lacking and not kept:
        raise UserError(f"No run has {metric.name}. {lacking[0]} Add such runs, or choose another --metric.")
    skipped += lacking
    return kept


def _features(run: Run, setup: Setup, report: Report) -> dict[str, dict[str, str | None]]:
    """Return what a step may be blamed on, for each stack. The empty name stands for the first."""
    hosts = fold({host for case in report.cases for host in case.hosts})
    features: dict[str, dict[str, str | None]] = {
        stack: {
            "hosts": hosts,
            **differences.features(platform, packages.imported(run, stack)),
            "devices": str(len(platform.software.backends[setup.device].devices)),
            "trainmark": report.trainmark,
        }
        for stack, platform in setup.stacks.items()
        if setup.device in platform.software.backends
    }
    return {"": next(iter(features.values()), {"hosts": hosts}), **features}


def sample_run(run: Run, report: Report, metric: Metric = RATE) -> RunSamples:
    """Return a run's value of the metric for each series. Of a run on many hosts, the median host counts."""
    if (setup := run.manifest.setup) is None:
        return RunSamples(run.path, report.created, False, [])
    # Without its copies a case keeps its series when a node loses a device.
    stack_of = {
        case_id(workload, axes): axes.stack
        for workload, axes in {
            (case.workload, replace(case.axes, host=None, copies=1)) for case in setup.cases
        }
    }
    grouped: dict[tuple[str, str, str, bool], list[Observed]] = {}
    for reading in readings(run, report, metric):
        if reading.case != DEVICES and (reading.value or reading.case != SCORE):
            grouped.setdefault(
                ((*reading.aliases, reading.case)[0], reading.device, reading.unit, reading.verified), []
            ).append(reading)
    by_stack, samples = _features(run, setup, report), []
    for (case, device, unit, verified), case_readings in grouped.items():
        values = [reading.value for reading in case_readings if reading.value and reading.value > 0]
        value, fault = (statistics.median(values), None) if values else (None, case_readings[0].fault)
        if not (value or fault):  # steps and alarms are ratios, which a zero does not have
            fault = f"its {metric.name} is {'negative' if case_readings[0].value else 'zero'}"
        name = f"{case} at {setup.size}" if case == SCORE and setup.size else case
        key = (name, device, f"{report.suite.name} {report.suite.version}", unit, verified)
        features = by_stack.get(stack_of.get(case, ""), by_stack[""])
        samples.append(
            (key, _Sample(run.path, report.created, value, fault, features, case_readings[0].cut_short))
        )
    return RunSamples(run.path, report.created, True, samples)


def join_samples(runs: Iterable[RunSamples], skipped: list[str], metric: Metric = RATE) -> History:
    """Return the history of runs that were sampled for this metric."""
    by_series: dict[_SeriesKey, list[_Sample]] = {}
    for run in runs:
        if not run.has_begun:
            skipped.append(f"{run.run} never began.")
        for key, sample in run.samples:
            by_series.setdefault(key, []).append(sample)
    series = [_series(*key, samples, metric, len(by_series)) for key, samples in by_series.items()]
    if metric is not RATE:
        series = _with_values(series, metric, skipped)
    return History(FORMAT, series, skipped, metric.name, metric.better)


def make_history(runs: Iterable[Run], skipped: list[str], metric: Metric = RATE) -> History:
    """Follow one metric of each case over the runs."""
    return join_samples(
        (sample_run(run, make_overview(run, metric), metric) for run in runs), skipped, metric
    )
