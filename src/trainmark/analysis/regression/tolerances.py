"""Makes references from good runs."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from trainmark.analysis.metrics.registry import METRICS, RATE, Direction, Metric
from trainmark.analysis.regression.references import readings, suite_label
from trainmark.analysis.report import Report, make_report
from trainmark.analysis.stats import prediction_reach
from trainmark.errors import UserError
from trainmark.plan.files.references import DEVICES, SCORE, Reference
from trainmark.store.records import Run

MIN_TOLERANCE, TOLERANCE_OF_FEW_RUNS, MAX_TOLERANCE = 0.05, 0.1, 0.5
WIDE_TOLERANCE, CAPPED_TOLERANCE = 0.15, 0.4
MIN_RUNS_FOR_A_SPREAD = 3


class _Subject(NamedTuple):
    """What one entry of the file is about."""

    device: str
    case: str
    unit: str
    size: str | None
    suite: str | None


def _farthest(values: Sequence[float]) -> float:
    """Return the share around their median that covers all of these values, with a little to spare."""
    return max(abs(value / statistics.median(values) - 1) for value in values) + 0.01


def tolerance(values: Sequence[float], better: Direction = "higher") -> float:
    """Return the share by which a value may be worse: enough for these runs and for the next good one."""
    logs = [math.log(value) for value in values]
    seen = _farthest(values)
    if len(values) < MIN_RUNS_FOR_A_SPREAD:
        return max(TOLERANCE_OF_FEW_RUNS, seen)
    reach = prediction_reach(logs, 0.99)
    predicted = -math.expm1(-reach) if better == "higher" else math.expm1(min(reach, 1.0))
    return max(MIN_TOLERANCE, seen, predicted)


def _values(
    runs: Sequence[Run], reports: Sequence[Report], metric: Metric, notes: list[str]
) -> dict[_Subject, list[float]]:
    """Return each subject's value in each run, and add to `notes` the cases that lack the metric."""
    values: dict[_Subject, list[float]] = {}
    lacking: dict[str, None] = {}
    for run, report in zip(runs, reports, strict=True):
        by_host: dict[_Subject, list[float]] = {}
        for reading in readings(run, report, metric):
            size = report.size if reading.case == SCORE else None
            suite = None if reading.case == DEVICES else suite_label(report)
            if (
                reading.value
                and reading.value > 0
                and not (reading.case == DEVICES and report.device == "cpu")
            ):
                subject = _Subject(reading.device, reading.case, reading.unit, size, suite)
                by_host.setdefault(subject, []).append(reading.value)
            elif reading.metric:
                why = reading.fault or f"its {metric.name} is {'negative' if reading.value else 'zero'}"
                lacking[f"{reading.case} in {run.path} is left out: {why}."] = None
        for subject, host_values in by_host.items():
            values.setdefault(subject, []).append(statistics.median(host_values))
    if lacking and not values:
        raise UserError(
            f"No run has {metric.name}. {next(iter(lacking))} Give other runs, or choose another --metric."
        )
    units: dict[tuple[str, str], str] = {}
    for subject in values:
        if (unit := units.setdefault((subject.device, subject.case), subject.unit)) != subject.unit:
            raise UserError(
                f"The {metric.name} of {subject.case} has two units: {unit}, and {subject.unit}. "
                "Give runs with the same options."
            )
    notes += lacking
    return values


def _reference(
    subject: _Subject, values: Sequence[float], metric: Metric, is_two_sided: bool, notes: list[str]
) -> Reference:
    """Return the subject's entry, and add to `notes` if its bound is wide."""
    if subject.case == DEVICES:
        return Reference(**subject._asdict(), value=max(values), lower=0.0, upper=0.0)
    what = subject.case if metric is RATE else f"{metric.name} of {subject.case}"
    spread = f"{what} ranges from {min(values):.4g} to {max(values):.4g} in these runs"
    if _farthest(values) > MAX_TOLERANCE:
        raise UserError(f"{spread}. Leave out the outliers.")
    needed, cap = tolerance(values, metric.better), max(CAPPED_TOLERANCE, _farthest(values))
    worse = math.ceil(1000 * min(needed, cap)) / 1000
    if worse > WIDE_TOLERANCE:
        risk = ", and a good run may still miss it" if needed > cap else ""
        notes.append(
            f"{spread}, so its bound passes a result that is {worse:.0%} worse{risk}. "
            "Give more runs, or steadier ones."
        )
    gain = max(0.25, 2 * worse)
    lower: float | None
    upper: float | None
    if metric.better == "higher":
        lower, upper = -worse, gain if is_two_sided else None
    else:
        lower, upper = round(1 / (1 + gain) - 1, 3) if is_two_sided else None, worse
    value = float(f"{statistics.median(values):.5g}")
    better = None if metric is METRICS.get(metric.name) else metric.better
    return Reference(
        **subject._asdict(), metric=metric.name, better=better, value=value, lower=lower, upper=upper
    )


def make_references(
    runs: Sequence[Run],
    metrics: Sequence[Metric] = (RATE,),
    notes: list[str] | None = None,
    is_two_sided: bool = False,
) -> list[Reference]:
    """Return an entry for each case and metric, and add to `notes` those that are left out or are weak.

    Only `is_two_sided` entries also bound the side on which a metric gets better.
    """
    reports = [make_report(run) for run in runs]
    kinds = {f"{suite_label(report)} at size {report.size}" for report in reports if report.has_begun}
    if len(kinds) > 1:
        raise UserError(f"The runs are of {' and '.join(sorted(kinds))}. Give runs of one suite and size.")
    for run, report in zip(runs, reports, strict=True):
        if not report.passed:
            raise UserError(f"{run.path} is unfinished or has faults, so it is no reference. Leave it out.")
    notes = [] if notes is None else notes
    return [
        _reference(subject, values, metric, is_two_sided, notes)
        for metric in metrics
        for subject, values in _values(runs, reports, metric, notes).items()
    ]
