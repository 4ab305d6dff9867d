"""The sections of a run report on ranks, stacks and partitions."""

from trainmark.analysis.compare.scaling import MIN_GAIN, Scaling
from trainmark.analysis.finding import CANNOT_TELL
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import Estimate
from trainmark.plan.axes import LOOP_AXES
from trainmark.present.document import Document, Table, count, marked, number, span
from trainmark.present.html import charts
from trainmark.present.sections.section import Section


def _bracketed(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    return number(estimate.value) + (
        "" if estimate.low is None else f" ({span(estimate.low, estimate.high)})"
    )


def _percent(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    return f"{estimate.value:.0%}" + (
        "" if estimate.low is None else f" ({estimate.low:.0%} to {estimate.high:.0%})"
    )


def scaling_verdict(scaling: Scaling) -> str:
    """Say up to how many ranks the throughput scales."""
    verdict = f"Throughput still scales at {scaling.points[-1].ranks} ranks, the largest count measured."
    if scaling.unclear_beyond:
        verdict = (
            f"{CANNOT_TELL} whether throughput scales beyond {count(scaling.unclear_beyond, 'rank')}, "
            f"which takes {MIN_GAIN:.0%} of the ideal gain."
        )
    if scaling.pays_up_to:
        verdict = (
            f"Throughput scales poorly beyond {count(scaling.pays_up_to, 'rank')}: "
            f"larger counts bring under {MIN_GAIN:.0%} of the ideal gain."
        )
    return verdict


def _series(scaling: Scaling) -> Document:
    place = "".join(f", {axis} {value}" for axis, value in scaling.axes.items())
    rows = [
        [
            point.ranks,
            point.hosts or "-",
            _bracketed(point.rate),
            _bracketed(point.rate_per_rank),
            _bracketed(point.speedup),
            _percent(point.efficiency),
            "" if point.paired else "unpaired",
        ]
        for point in scaling.points
    ]
    work = "the same batch on each rank" if scaling.mode == "weak" else "one global batch for all ranks"
    return [
        marked(f"Workload {scaling.workload}{place}, with {work} ({scaling.mode} scaling)", scaling.verified)
        + ":",
        Table([">ranks", ">hosts", scaling.unit, "per rank", "speed-up", "efficiency", ""], rows),
        scaling_verdict(scaling),
    ]


def _as_given(case: CaseResult, axis: str) -> object:
    """Return a case's value on an axis, or "-" if the planner chose it, as it does for each rank count."""
    return "-" if case.layout and axis in case.layout.chosen else getattr(case.axes, axis)


def _overview(report: Report) -> Table:
    """Show the rates with a row for each partition and stack, and a column for each count of ranks."""
    ranks = sorted({case.axes.ranks for case in report.cases})
    shown = ["precision", "data", "partition", "stack"]
    shown += [
        axis
        for axis in LOOP_AXES
        if axis != "data" and len({_as_given(case, axis) for case in report.cases} - {"-"}) > 1
    ]
    shown += ["params"] if any(case.axes.params for case in report.cases) else []
    lines: dict[tuple[object, ...], dict[int, str]] = {}
    for case in report.cases:
        axes = case.axes
        batch = axes.global_batch or axes.batch
        line = lines.setdefault((case.workload, batch, *(_as_given(case, axis) for axis in shown)), {})
        line[axes.ranks] = number(case.rate.value) if case.rate else case.status
    header = ["workload", ">batch", *shown]
    rows = [[*key, *(line.get(size, "-") for size in ranks)] for key, line in lines.items()]
    return Table([*header, *(f">{count(size, 'rank')}" for size in ranks)], rows)


def _stack_differences(report: Report) -> Document:
    rows = [
        [stack.stack, difference.what, difference.baseline or "-", difference.other or "-"]
        for stack in report.stacks
        for difference in stack.differences
    ]
    baseline = report.stacks[0].stack if report.stacks else ""
    return [Table(["stack", "what", f"in {baseline}", "in this one"], rows)]


SECTIONS = (
    Section(
        "Rates by partition, stack and ranks",
        lambda report: [_overview(report)] if any(case.axes.partition for case in report.cases) else [],
    ),
    Section(
        "Scaling",
        lambda report: [block for scaling in report.scaling for block in _series(scaling)],
        chart=lambda report: charts.several(map(charts.scaling, report.scaling)),
    ),
    Section("What differs between the stacks", _stack_differences, in_brief=True),
)
