"""The output of `history`: cases over time."""

from trainmark.analysis.metrics.registry import RATE, Metric, named_metric
from trainmark.analysis.regression.history import History, Series, Step
from trainmark.present.document import Document, Items, Table, caveats, marked, number, section
from trainmark.present.formats import View
from trainmark.present.sections.metrics import metric_sentence

_BARS = "_.-=^"
_MAX_RUNS_DRAWN = 40


def _trend(series: Series) -> str:
    points = series.points[-_MAX_RUNS_DRAWN:]
    values = [point.value for point in points if point.value]
    low, high = 0.9 * min(values, default=0), 1.1 * max(values, default=0)
    return "".join(
        _BARS[int(len(_BARS) * (point.value - low) / (high - low))] if point.value else "x"
        for point in points
    )


def _step(series: Series, step: Step, metric: Metric) -> str:
    changes = "; ".join(map(str, step.changes)) or "Nothing that is recorded changed"
    direction = "up" if step.ratio > 1 else "down"
    verdict = "" if metric is RATE else f", which is {metric.word_for(has_risen=step.ratio > 1)},"
    return (
        f"{series.case} on {series.device} stepped {direction} {abs(step.ratio - 1):.0%}{verdict} "
        f"at {step.run} ({step.created}). {changes}."
    )


def _remark(series: Series) -> str:
    last = series.points[-1]
    if last.fault or last.alarm:
        return last.fault or f"ALARM: {last.alarm}"
    return "" if series.can_alarm else "too few runs to judge"


def _document(history: History) -> Document:
    rows = [
        [
            marked(series.case, series.verified, any(point.cut_short for point in series.points)),
            series.device,
            len(series.points),
            number(series.points[-1].value),
            series.unit,
            _trend(series),
            _remark(series),
        ]
        for series in history.series
    ]
    alarms = [
        [series.case, point.created, number(point.value), point.alarm, point.run]
        for series in history.series
        for point in series.points
        if point.alarm
    ]
    metric = named_metric(history.metric, history.better)
    steps = [_step(series, step, metric) for series in history.series for step in series.steps]
    return [
        *([] if metric is RATE else [metric_sentence(metric)]),
        Table(["case", "device", ">runs", ">latest", "unit", "oldest to latest", ""], rows),
        f"Each mark is one of a case's last {_MAX_RUNS_DRAWN} runs: "
        f"{' '.join(_BARS)} go from low to high, and x is a run without a value.",
        *section("Steps", Items(steps)),
        *section("Alarms", Table(["case", "when", ">value", "against earlier runs", "run"], alarms)),
        *section("Not read" if metric is RATE else "Left out", Items(history.skipped)),
    ]


def _sheet(history: History) -> Table:
    rows = []
    for series in history.series:
        steps = {step.run: step.ratio for step in series.steps}
        rows += [
            [
                series.case,
                series.device,
                series.suite,
                series.unit,
                point.run,
                point.created,
                point.value,
                point.fault,
                point.alarm,
                steps.get(point.run),
                caveats(series.verified, point.cut_short),
            ]
            for point in series.points
        ]
    header = [
        "case",
        "device",
        "suite",
        "unit",
        "run",
        "created",
        "value",
        "fault",
        "alarm",
        "step",
        "remark",
    ]
    if history.metric == RATE.name:
        return Table(header, rows)
    return Table([*header, "metric"], [[*row, history.metric] for row in rows])


HISTORY = View(_document, _sheet)
