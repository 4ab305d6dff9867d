"""Checks a run against references."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import model_validator

from trainmark.analysis.metrics.registry import (
    METRICS,
    RATE,
    Direction,
    Metric,
    MetricEstimate,
    named_metric,
    unknown_metric_message,
)
from trainmark.analysis.report import Report, make_report
from trainmark.analysis.score import Score
from trainmark.errors import suggest
from trainmark.plan.cases import case_id
from trainmark.plan.files.references import (
    DEVICES,
    SCORE,
    Reference,
    ReferenceFile,
    load_references,
    plain_name,
)
from trainmark.plan.files.validation import KeyNameError
from trainmark.store.records import FORMAT, Run
from trainmark.system.device import default_size, device_model
from trainmark.worker.status import Origin

_NO_CASE = "it matches no case."


@dataclass(frozen=True)
class Observed:
    """One value of a run that a reference can name."""

    device: str
    case: str
    host: str | None
    unit: str
    value: float | None
    fault: str | None = None  # why there is no value
    aliases: tuple[str, ...] = ()
    verified: bool = True  # false for an imported rate or an external command's
    cut_short: bool = False
    metric: str | None = None  # None for the score and the number of devices
    interval: tuple[float, float] | None = None  # of the value, over the rounds


@dataclass(frozen=True)
class Outcome:
    """The result of checking one value against its reference."""

    case: str
    host: str | None
    result: str  # "pass", "miss", "error" or "unchecked"
    reason: str | None
    value: float | None
    unit: str
    reference: float | None = None
    low: float | None = None
    high: float | None = None
    verified: bool = True
    cut_short: bool = False
    metric: str | None = None  # None for the score, the number of devices and the run as a whole
    value_low: float | None = None  # these two are the value's 95% interval
    value_high: float | None = None
    unclear: bool = False  # a pass or a miss whose interval crosses a bound, or that has no interval
    job: str | None = None  # in the check of several jobs


@dataclass(frozen=True)
class Verdict:
    """The result of `trainmark check`."""

    format: int
    run: str
    passed: bool
    checks: list[Outcome]


class _FileOfKnownMetrics(ReferenceFile):
    @model_validator(mode="after")
    def _metrics_are_known(self) -> "_FileOfKnownMetrics":
        for index, entry in enumerate(self.reference):
            if entry.metric not in METRICS and not entry.better:
                hint = 'For a metric that a suite defines, add better = "higher" or "lower".'
                message = f"{unknown_metric_message(entry.metric)} {hint}"
                raise KeyNameError(("reference", index, "metric"), message)
            if entry.metric == RATE.name and entry.better not in (None, RATE.better):
                raise KeyNameError(
                    ("reference", index, "better"), "a higher rate is better. Remove this key."
                )
        return self


def _metric_of(reference: Reference) -> Metric:
    return named_metric(reference.metric, reference.better or METRICS[reference.metric].better)


def load_checked_references(path: Path) -> list[Reference]:
    """Read a reference file, and refuse an unknown metric in the entry of any device."""
    return load_references(path, _FileOfKnownMetrics)


def suite_label(report: Report) -> str:
    """Return the suite's name and version, as a reference file states them."""
    return f"{report.suite.name} {report.suite.version}"


def _interval(estimate: MetricEstimate | Score | None) -> tuple[float, float] | None:
    if estimate is None or estimate.low is None or estimate.high is None:
        return None
    return estimate.low, estimate.high


def readings(run: Run, report: Report, metric: Metric = RATE) -> Iterator[Observed]:
    """Yield the metric of each case. With the rate come the scores and the numbers of devices."""
    device = str(report.device)
    hosts = next(iter(run.platforms.values()), {})
    working = {name: platform for name, platform in hosts.items() if device in platform.software.backends}

    def model(host: str | None) -> str:
        return (host in working and device_model(working[str(host)], device)) or str(report.device_model)

    planned = run.manifest.setup.cases if run.manifest.setup else []
    for case, planned_case in zip(report.cases, planned, strict=True):
        axes = dataclasses.replace(case.axes, host=None)
        is_imported = case.origin == Origin.IMPORTED
        key, single_copy_id = (
            case.id if is_imported else case_id(case.workload, named_axes)
            for named_axes in (axes, dataclasses.replace(axes, copies=1))
        )
        aliases: tuple[str, ...] = (single_copy_id,)
        is_usual = axes.ranks <= 1 and axes.tuning != "plain" and not axes.setting
        if is_usual and set(planned_case.modified) <= {"copies"}:
            aliases += (case.workload.lower(),)  # any other case is other work than the name promises
        estimate = case.metrics.get(metric.name)
        value, fault = (estimate.value, None) if estimate else (None, case.why_lacking(metric))
        if estimate and estimate.better != metric.better:
            value, fault = None, f"its {metric.name} is better when {estimate.better}, not {metric.better}"
        case_device = (case.axes.device_model or "unknown") if is_imported else model(case.axes.host)
        unit = case.marked_unit(
            estimate.unit if estimate else metric.unit_for(planned_case, run.manifest.plan)
        )
        yield Observed(
            case_device,
            key,
            case.axes.host,
            unit,
            value,
            fault,
            aliases,
            not case.is_unverified,
            case.cut_short,
            metric.name,
            _interval(estimate),
        )
    if metric is not RATE:
        return
    scores = (
        [(host.name, host.score) for host in report.fleet.hosts] if report.fleet else [(None, report.score)]
    )
    for name, score in scores:
        why = "there is no whole score" if not score else "the score is modified" if score.modified else None
        why = "the run has several scores; check its cases" if len(report.scores) > len(scores) else why
        value = score.value if score and not why else None
        yield Observed(
            model(name),
            SCORE,
            name,
            SCORE,
            value,
            why,
            verified=not score or score.verified,
            interval=_interval(score) if value else None,
        )
    for name in dict.fromkeys(
        [*hosts, *(host.name for host in (report.fleet.hosts if report.fleet else []))]
    ):
        backend = working[name].software.backends[device] if name in working else None
        yield Observed(model(name), DEVICES, name, DEVICES, len(backend.devices) if backend else 0)


def _crosses_a_bound(reading: Observed, bounds: Sequence[float | None]) -> bool:
    """Return whether the rounds leave it open on which side of a bound the true value is."""
    if reading.interval is None:
        return reading.case != DEVICES  # a count has no noise
    return any(bound is not None and reading.interval[0] < bound < reading.interval[1] for bound in bounds)


def _judge(reading: Observed, reference: Reference, metric: Metric) -> Outcome:
    low, high = reference.bounds if metric.better == "higher" else reference.bounds_where_lower_is_better
    result, reason = "pass", None
    unit = plain_name(reference.unit).replace(" /", "/").replace("/ ", "/")
    if reading.unit and unit != plain_name(reading.unit):
        result, reason = "error", f"the reference is in {reference.unit}, and the result in {reading.unit}"
        if metric is RATE and reading.metric and "/s" not in unit:
            reason += ". An entry without `metric` is for the rate"
    elif reading.value is None:
        result, reason = "error", reading.fault
    elif (low is not None and reading.value < low) or (high is not None and reading.value > high):
        side = "below" if reading.value < reference.value else "above"
        result, reason = "miss", f"{abs(reading.value / reference.value - 1):.1%} {side} the reference"
    return Outcome(
        reading.case,
        reading.host,
        result,
        reason,
        reading.value,
        reading.unit,
        reference.value,
        low,
        high,
        reading.verified,
        reading.cut_short,
        reading.metric,
        value_low=reading.interval[0] if reading.interval else None,
        value_high=reading.interval[1] if reading.interval else None,
        unclear=result != "error" and _crosses_a_bound(reading, (low, high)),
    )


def _matches(reference: Reference, candidates: Sequence[Observed], report: Report) -> list[Observed] | str:
    """Return the readings of one run that a reference applies to, or the reason that there are none."""
    name = plain_name(reference.case)
    is_of_suite = plain_name(reference.suite or suite_label(report)) == plain_name(suite_label(report))
    if not (reference.size in (None, report.size) and is_of_suite):
        return f"it is for another suite or size than {suite_label(report)} at {report.size}"
    is_sized = any(reading.verified and name in reading.aliases[1:] for reading in candidates)
    if report.size and (name == SCORE or is_sized):
        size = reference.size or default_size(str(report.device))
        if size != report.size:
            return f"it is for the size {size}, and the run is at {report.size}. State its `size`"
    found = [reading for reading in candidates if reading.case == name] or [
        reading for reading in candidates if name in reading.aliases
    ]
    if len(cases := dict.fromkeys(reading.case for reading in found)) > 1:
        return f"it fits several cases. Name one of {', '.join(cases)}"
    return found or f"{_NO_CASE}{suggest(name, dict.fromkeys(reading.case for reading in candidates))}"


def _unmatched(reference: Reference, reason: str) -> Outcome:
    metric = None if plain_name(reference.case) in (SCORE, DEVICES) else reference.metric
    return Outcome(
        reference.case, None, "error", reason, None, reference.unit, reference.value, metric=metric
    )


class _RunCheck:
    """The readings of one run, and which of them a reference has been applied to."""

    def __init__(self, run: Run, job: str | None, metrics: Collection[tuple[str, Direction]]) -> None:
        self.report, self.job, self.checked = make_report(run), job, set[Observed]()
        self._found = {
            metric: list(readings(run, self.report, named_metric(*metric))) if self.report.cases else []
            for metric in metrics
        }

    def _in_job(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        return [dataclasses.replace(outcome, job=self.job) for outcome in outcomes]

    def apply(self, reference: Reference) -> list[Outcome] | str:
        """Return the outcomes of a reference, or why it matches nothing. Another device's has none."""
        device, metric = plain_name(reference.device), _metric_of(reference)
        of_device = [
            reading
            for reading in self._found[metric.name, metric.better]
            if plain_name(reading.device) == device
        ]
        matched = _matches(reference, of_device, self.report) if of_device else []
        if isinstance(matched, str):
            return matched
        self.checked.update(matched)
        return self._in_job(_judge(reading, reference, metric) for reading in matched)

    def without_reference(self) -> list[Outcome]:
        """Return an outcome for each rate that no reference was applied to."""
        lacks = "it has no reference" if len(self._found) == 1 else "its rate has no reference"
        return self._in_job(
            Outcome(
                reading.case,
                reading.host,
                "unchecked" if reading.value else "error",
                reading.fault or lacks,
                reading.value,
                reading.unit,
                verified=reading.verified,
                cut_short=reading.cut_short,
                metric=reading.metric,
            )
            for reading in self._found[RATE.name, RATE.better]
            if reading not in self.checked and reading.aliases
        )

    def faults(self) -> list[Outcome]:
        """Return an error for each fault of the run as a whole."""
        fleet = self.report.fleet
        faults = [f"bad hosts: {fleet.bad_hosts}"] if fleet and fleet.bad_hosts else []
        faults += [] if self.report.complete else ["the run is not complete"]
        return self._in_job(map(_run_error, faults))


def _run_error(fault: str) -> Outcome:
    return Outcome("run", None, "error", fault, None, "")


def check(run: Run, references: Sequence[Reference]) -> Verdict:
    """Judge each entry that is for the run's device, and list each rate that has no entry."""
    return check_jobs(run.path, {None: run}, references)


def check_jobs(path: str, runs: Mapping[str | None, Run], references: Sequence[Reference]) -> Verdict:
    """Check runs, by the names of their jobs, as one. An entry must match in some job, not in every job."""
    metrics = dict.fromkeys((metric.name, metric.better) for metric in (RATE, *map(_metric_of, references)))
    jobs = [_RunCheck(run, job, metrics) for job, run in runs.items()]
    outcomes = []
    for reference in references:
        answers = [job.apply(reference) for job in jobs]
        judged = [outcome for answer in answers if not isinstance(answer, str) for outcome in answer]
        # A job may lack the case. Any other reason would leave a case unchecked that the entry is meant for.
        reasons = [answer for answer in answers if isinstance(answer, str)]
        reasons = [reason for reason in reasons if not reason.startswith(_NO_CASE)] or (
            [] if judged else reasons
        )
        outcomes += [*judged, *(_unmatched(reference, reason) for reason in reasons[:1])]
    outcomes += [outcome for job in jobs for outcome in (*job.without_reference(), *job.faults())]
    for model in dict.fromkeys(job.report.device_model for job in jobs):
        checked = [reading for job in jobs if job.report.device_model == model for reading in job.checked]
        if not any(reading.aliases or reading.case == SCORE for reading in checked):
            named = ", ".join(dict.fromkeys(reference.device for reference in references)) or "no device"
            where = "the run" if len(jobs) == 1 else "a job"
            outcomes.append(
                _run_error(f"no case or score was checked: {where} is on {model}, and the file has {named}")
            )
    return Verdict(
        FORMAT, path, all(outcome.result in ("pass", "unchecked") for outcome in outcomes), outcomes
    )
