"""Shows step times and latencies, and says how the cases of each comparison were timed."""

import collections
from collections.abc import Sequence

from trainmark.analysis.compare.paired import Comparison
from trainmark.analysis.metrics.latency import MIN_STEPS_FOR_P90, MIN_STEPS_FOR_P99
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.selftest import SelfTest
from trainmark.present.document import Document, Table, names, number, span
from trainmark.present.html import charts, figures
from trainmark.present.html.blocks import Charts
from trainmark.present.html.figures import FROM_ZERO, Line
from trainmark.present.sections.section import Section

_STATISTICS = ("step_seconds_p50", "step_seconds_p99", "step_seconds_max")


def describe_method(comparison: Comparison | SelfTest) -> str:
    """Say whether two cases took turns, and why not if they did not."""
    if comparison.interleaved_pairs == comparison.pairs:
        return "The cases were interleaved: they took turns in short slices, so that they met the same noise."
    rounds = " in some rounds" if comparison.interleaved_pairs else ""
    reasons = "; ".join(comparison.whole_window_reasons) or "the run is from an earlier release"
    return f"The cases were timed in whole windows{rounds}, which is noisier than taking turns: {reasons}."


def method_sentences(report: Report) -> list[str]:
    """Say which of the comparisons were interleaved, and why the others were not."""
    workloads: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for comparison in report.comparisons:
        if comparison.paired:
            workloads[describe_method(comparison)][comparison.workload] = None
    if len(workloads) == 1:
        return list(workloads)
    return [f"{sentence} ({names(list(named))})" for sentence, named in workloads.items()]


def _step_table(cases: Sequence[CaseResult]) -> Table:
    rows = []
    for case in cases:
        if (steps := case.steps) and not case.latency:
            share = steps.stalled_share
            rows.append(
                [
                    case.id,
                    *(number(1000 * case.metrics[name].value) for name in _STATISTICS),
                    number(100 * share.value),
                    span(share.times(100).low, share.times(100).high),
                ]
            )
    return Table(["case", ">median, ms", ">99th percentile", ">longest", ">stalled, %", "95% interval"], rows)


def _latency(report: Report) -> Document:
    timed = [(case, case.latency) for case in report.cases if case.latency]
    if not timed:
        return []
    rows = []
    for case, latency in timed:
        median = latency.p50_seconds.times(1000)
        tail = (latency.p90_seconds, latency.p99_seconds, latency.max_seconds)
        cells = [number(1000 * seconds.value) if seconds else "-" for seconds in tail]
        rows.append(
            [case.id, number(median.value), span(median.low, median.high), *cells, f"{latency.steps:,}"]
        )
    header = ["case", ">median, ms", "95% interval", ">90th percentile", ">99th percentile", ">longest"]
    note = "A latency is the time for one whole batch, until the device has finished it."
    if not all(latency.p99_seconds for _, latency in timed):
        note += (
            f" The 90th percentile needs {MIN_STEPS_FOR_P90} steps in a window, and the 99th needs "
            f"{MIN_STEPS_FOR_P99}: give --steps {MIN_STEPS_FOR_P99} or more."
        )
    return [Table([*header, ">steps"], rows), note]


def _step_charts(report: Report) -> Charts:
    labels, drawn = charts.labels(report.cases), []
    for case in sorted(report.cases, key=lambda case: -case.steps.stalled_share.value if case.steps else 0):
        if steps := case.steps:
            lines = [
                Line("longest", [(step, 1000 * longest) for step, _, longest in steps.timeline]),
                Line("mean", [(step, 1000 * mean) for step, mean, _ in steps.timeline]),
            ]
            has_groups = bool(steps.timeline) and steps.timeline[0][0] > 1
            title = f"{labels[case.id]}, round {steps.longest_round}, ms"
            drawn.append(figures.lines(title, lines if has_groups else lines[:1], "timed steps", y=FROM_ZERO))
    return charts.several(drawn)


SECTIONS = (
    Section("Latency", _latency, in_brief=True),
    Section(
        "Step times",
        lambda report: [_step_table(report.cases)],
        chart=_step_charts,
        caption="Each chart shows the first rank in the round with the longest step. "
        "The table has medians over the rounds.",
    ),
)
