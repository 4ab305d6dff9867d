"""The charts of a run."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from trainmark.analysis.compare.paired import MARGIN
from trainmark.analysis.compare.scaling import Scaling
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import UNPAIRED_MARGIN, Estimate
from trainmark.plan.axes import PARAM_PREFIX, param_axis
from trainmark.present.document import marked, shown_verdict
from trainmark.present.html import figures
from trainmark.present.html.blocks import Chart, Charts
from trainmark.present.html.figures import FROM_ZERO, GREY, PERCENT, VERDICT_COLOURS, Line, Row
from trainmark.worker.params import split_params

DOTS_CAPTION = "Dots are medians over the rounds, and whiskers are 95% intervals."
_MAX_CHARTS = 30
_MAX_VALUE_LENGTH = 22
_PART_COLOURS = {
    "computing": figures.BLUE,
    "computing and exchanging": GREY,
    "waiting for input": "#e08a1e",
    "waiting for gradients": "#c2569f",
}
T = TypeVar("T")


def _grouped(cases: Iterable[CaseResult], key: Callable[[CaseResult], T]) -> dict[T, list[CaseResult]]:
    groups = collections.defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups


def describe_value(axis: str, value: object) -> str:
    """Format an axis value for a label, with the axis's name where the value alone is unclear."""
    text = str(value) if len(str(value)) <= _MAX_VALUE_LENGTH else f"…{str(value)[-_MAX_VALUE_LENGTH:]}"
    if axis.startswith(PARAM_PREFIX):
        return f"{axis.removeprefix(PARAM_PREFIX)} {text}"
    if axis == "ranks":
        return "1 rank" if value == 1 else f"{value} ranks"
    return (
        f"{axis.replace('_', ' ')} {text}"
        if not isinstance(value, str) or axis in ("cudnn", "link_rate", "recompute")
        else text
    )


def _values_by_axis(case: CaseResult) -> dict[str, object]:
    params = {param_axis(name): value for name, value in split_params(case.axes.params).items()}
    return {**case.axes.stated(), "params": None, **params}


def places(cases: Sequence[CaseResult], without: Sequence[str] = ()) -> dict[str, str]:
    """Return, by case id, the axis values that set each case apart from the others of its workload."""
    variants = {}
    for block in _grouped(cases, lambda case: case.workload).values():
        rows = [*map(_values_by_axis, block)]
        varied = [
            axis for axis in rows[0] if axis not in without and len({row.get(axis) for row in rows}) > 1
        ]
        for case, row in zip(block, rows, strict=True):
            variants[case.id] = ", ".join(
                describe_value(axis, row[axis]) for axis in varied if row.get(axis) is not None
            )
    return variants


def labels(cases: Sequence[CaseResult], without: Sequence[str] = ()) -> dict[str, str]:
    """Return a short chart label for each case, by its id."""
    variants = places(cases, without)
    return {case.id: " · ".join(filter(None, (case.workload, variants[case.id]))) for case in cases}


def several(charts: Iterable[Chart], limit: int = _MAX_CHARTS) -> Charts:
    """Group the charts that have data, up to a limit."""
    drawn = [chart for chart in charts if chart.traces]
    return Charts(drawn[:limit], max(0, len(drawn) - limit))


def rates(cases: Sequence[CaseResult]) -> Chart:
    """Chart the rate of each case."""
    names, units = labels(cases), {case.unit for case in cases if case.rate}
    rows = [Row(marked(names[case.id], case.verified), case.rate, case.unit) for case in cases if case.rate]
    return figures.dots(units.pop() if len(units) == 1 else "Items per second, each in its own unit", rows)


def ratios(report: Report) -> Charts:
    """Chart the ratios of the comparisons, with one chart for each baseline and margin."""
    names, grouped = labels(report.cases), collections.defaultdict(list)
    for comparison in report.comparisons:
        name = marked(names[comparison.other_case], comparison.verified)
        verdict = shown_verdict(comparison.verdict, comparison.may_be_chance)
        row = Row(name, comparison.ratio, verdict, VERDICT_COLOURS.get(verdict, GREY))
        title = f"Against {describe_value(comparison.axis, comparison.baseline)}"
        grouped[title, MARGIN if comparison.paired else UNPAIRED_MARGIN].append(row)
    return several(figures.dots(title, rows, margin=margin) for (title, margin), rows in grouped.items())


def scaling(series: Scaling) -> Chart:
    """Chart the speed-up against the number of ranks, beside the ideal speed-up."""
    ranks = [point.ranks for point in series.points]
    ideal = Line(
        "ideal",
        [(n, n / ranks[0]) for n in ranks],
        {"mode": "lines", "line": {"dash": "dash", "color": GREY}},
    )
    measured = Line(
        "measured" if series.verified else "unverified",
        [(point.ranks, point.speedup) for point in series.points],
    )
    title = ", ".join(
        [
            f"{series.mode.capitalize()} speed-up of {series.workload}",
            *(describe_value(*pair) for pair in series.axes.items()),
        ]
    )
    is_wide = ranks[-1] > 8 * ranks[0]
    axis = {"type": "log", "tickvals": ranks} if is_wide else {"tickvals": ranks}
    return figures.lines(title, [measured, ideal], "ranks", axis, {"type": "log"} if is_wide else FROM_ZERO)


def strategies(cases: Sequence[CaseResult]) -> Charts:
    """Chart each strategy's throughput against the link rate, where several link rates ran."""

    def speed(case: CaseResult) -> float:
        return case.communication.link_bits_per_second.value if case.communication else 0.0

    names, charts = labels(cases, ("strategy", "link_rate")), []
    for title, block in _grouped(filter(speed, cases), lambda case: names[case.id]).items():
        links = list(dict.fromkeys(case.axes.link_rate for case in sorted(block, key=speed)))
        lines = [
            Line(
                name,
                [
                    (case.axes.link_rate, case.rate)
                    for case in sorted(strategy_cases, key=lambda case: links.index(case.axes.link_rate))
                ],
            )
            for name, strategy_cases in _grouped(block, lambda case: case.axes.strategy).items()
        ]
        axis = {"type": "category", "categoryorder": "array", "categoryarray": links}
        if len(links) > 1:
            charts.append(figures.lines(f"{title}, {block[0].unit}", lines, "link rate", axis, FROM_ZERO))
    return several(charts)


def step_time(cases: Sequence[CaseResult]) -> Chart:
    """Chart the shares of a step spent computing, waiting for input and waiting for gradients."""
    names, rows = labels(cases), []
    for case in (case for case in cases if case.rate and (case.data_wait or case.communication)):
        communication, reading = case.communication, case.data_wait or 0.0
        if communication and not communication.wait_seconds:
            rows.append(
                (names[case.id], {"computing and exchanging": 1 - reading, "waiting for input": reading})
            )
            continue
        sending = (
            min(1 - reading, communication.wait_seconds.value / communication.step_seconds.value)
            if communication and communication.wait_seconds
            else 0.0
        )
        parts = {
            "computing": 1 - reading - sending,
            "waiting for input": reading,
            "waiting for gradients": sending,
        }
        rows.append((names[case.id], parts))
    return figures.shares("Share of a step", rows, _PART_COLOURS)


def losses(cases: Sequence[CaseResult]) -> Charts:
    """Chart the loss curves, with one chart for each workload."""
    variants, charts = places(cases), []
    for workload, block in _grouped(cases, lambda case: case.workload).items():
        lines = []
        for case in block:
            parts = case.evidence.get("trained", {}).get("parts", [])
            lines += [
                Line(f"{variants[case.id]} {part['name'] if len(parts) > 1 else ''}".strip(), part["curve"])
                for part in parts
            ]
        charts.append(figures.lines(f"Loss of {workload}", lines, "updates"))
    return several(charts)


def printed(cases: Sequence[CaseResult]) -> Charts:
    """Chart the rates and losses that external programs printed."""
    variants, charts = places(cases), []
    for workload, block in _grouped(
        (case for case in cases if case.observations), lambda case: case.workload
    ).items():
        last = {variants[case.id] or workload: case.observations[-1] for case in block}
        x_title = "steps" if all(observation.counts_steps for observation in last.values()) else "readings"
        rates = [Line(name, observation.readings) for name, observation in last.items()]
        charts.append(figures.lines(f"{workload}, {block[0].unit} (unverified)", rates, x_title, y=FROM_ZERO))
        for kind in ("loss", "perplexity"):
            curves = [
                Line(name, observation.curve)
                for name, observation in last.items()
                if observation.curve_of == kind
            ]
            charts.append(figures.lines(f"{kind.capitalize()} of {workload}", curves, x_title))
    return several(charts)


def _spread(values: Sequence[float]) -> Estimate:
    return Estimate(statistics.median(values), min(values), max(values))


def accuracies(cases: Sequence[CaseResult]) -> Charts:
    """Chart accuracy against epochs and against training time, as the median and range over the seeds."""
    variants, charts = places(cases), []
    for workload, block in _grouped(
        (case for case in cases if case.accuracy), lambda case: case.workload
    ).items():
        for x_title, field in (("epochs", "epochs"), ("seconds of training", "seconds")):
            lines = []
            for case in block:
                assert case.accuracy
                together = zip(*(seed.curve for seed in case.accuracy.seeds), strict=False)
                points = [
                    (
                        statistics.median(getattr(point, field) for point in seed_points),
                        _spread([point.accuracy for point in seed_points]),
                    )
                    for seed_points in together
                ]
                lines.append(Line(variants[case.id] or workload, points))
            chart = figures.lines(f"Accuracy of {workload}", lines, x_title, y=PERCENT)
            if target := block[0].accuracy and block[0].accuracy.target:
                goal = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": target, "y1": target}
                shapes = [{**goal, "line": {"dash": "dash", "color": GREY, "width": 1}}]
                chart = dataclasses.replace(chart, layout={**chart.layout, "shapes": shapes})
            charts.append(chart)
    return several(charts)


def efficiency(cases: Sequence[CaseResult]) -> Chart:
    """Chart each case's FLOP/s as a share of the measured matmul rate."""
    names = labels(cases)
    rows = [
        Row(names[case.id], share)
        for case in cases
        if case.efficiency and (share := case.efficiency.share_of_matmul)
    ]
    return figures.dots("The model's FLOP/s as a share of the matmul rate", rows, form=".0%")


def telemetry(cases: Sequence[CaseResult]) -> Charts:
    """Chart each device through the last window of the hottest case, and of lines case that soaked."""
    names, charts = labels(cases), []
    watched = [(case, case.telemetry.devices) for case in cases if case.telemetry and case.telemetry.devices]
    watched.sort(key=lambda pair: -max(device.celsius or 0 for device in pair[1]))
    for case, devices in [*watched[:1], *(pair for pair in watched[1:] if pair[0].soak)]:
        shown = sorted(devices, key=lambda device: -(device.celsius or 0))
        for field, title in (("use", "Use"), ("celsius", "°C"), ("megahertz", "MHz"), ("watts", "W")):
            lines = [
                Line(
                    f"{device.host} {device.device[:12]}",
                    [(point.seconds, getattr(point, field)) for point in device.curve],
                )
                for device in shown
            ]
            y = {**PERCENT, **FROM_ZERO} if field == "use" else None
            charts.append(figures.lines(f"{title}: {names[case.id]}", lines, "seconds", y=y))
    return several(charts)


def soaks(cases: Sequence[CaseResult]) -> Charts:
    """Chart the rate over time of each case that ran with --soak."""
    names = labels(cases)
    return several(
        figures.lines(
            f"{names[case.id]}, {case.unit}",
            [Line("rate", [(interval.seconds / 60, interval.rate) for interval in case.soak.stretches])],
            "minutes",
            y=FROM_ZERO,
        )
        for case in sorted(cases, key=lambda case: case.soak.ratio.value if case.soak else 0)
        if case.soak
    )
