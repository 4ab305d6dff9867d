"""The main sections of a run report: failures, notes, cases, comparisons and subscores."""

from collections.abc import Sequence

from trainmark.analysis.compare.paired import Comparison
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.plan.cases import UNSTATED, Axes
from trainmark.present.document import Table, marked, number, span
from trainmark.present.html import charts
from trainmark.present.sections.external import status_of
from trainmark.present.sections.headline import score_axes
from trainmark.present.sections.metrics import metrics_table
from trainmark.present.sections.notes import note_blocks
from trainmark.present.sections.section import Blocks, Collapsed, Section
from trainmark.present.sections.timing import method_sentences

_MAX_OPEN_LINES, _MAX_OPEN_ROWS = 12, 60
_DEGREES = ("tp", "pp", "ep", "shard")


def _cases_table(cases: Sequence[CaseResult]) -> Table:
    usual = Axes("", 0, "")
    stated = [case.axes.stated() for case in cases]
    shown = [
        axis
        for axis in vars(UNSTATED)
        if axis in ("batch", "precision", "ranks")
        or (
            axis not in ("size", "largest_batch", "forward_only")
            and any(axes[axis] not in (None, getattr(usual, axis)) for axes in stated)
        )
    ]
    shown = [axis for axis in shown if axis not in _DEGREES or any((axes[axis] or 1) > 1 for axes in stated)]
    header = [f">{axis}" if isinstance(getattr(usual, axis), int) else axis for axis in shown]
    rows, waits = [], any(case.data_wait for case in cases)
    for case, axes in zip(cases, stated, strict=True):
        slow = [number(result.rate) for result in case.rounds if result.round in case.slow_rounds]
        rate = (number(case.rate.value), span(case.rate.low, case.rate.high)) if case.rate else ("-", "-")
        rows.append(
            [
                case.workload,
                f"{case.weight:.3g}",
                *("-" if axes[axis] is None else axes[axis] for axis in shown),
                status_of(case),
                rate[0],
                case.unit,
                rate[1],
                f"{case.data_wait or 0:.0%}" if waits and case.rate else "",
                ", ".join(slow),
            ]
        )
    outliers = "slow outliers" if any(row[-1] for row in rows) else ""
    return Table(
        [
            "workload",
            ">weight",
            *header,
            "status",
            ">rate",
            "unit",
            "95% interval",
            ">input wait" if waits else "",
            outliers,
        ],
        rows,
    )


def _verdict(comparison: Comparison) -> str:
    verdict = marked(
        comparison.verdict if comparison.paired else f"{comparison.verdict} (unpaired)", comparison.verified
    )
    if comparison.parity and comparison.parity != "passed":
        return f"{verdict}, but parity {comparison.parity}"
    if comparison.may_be_chance:
        return f"{verdict}, but that may be chance among so many comparisons"
    if comparison.verdict != "unclear":
        return verdict
    if comparison.rounds_to_settle is None:
        return f"{verdict}: too noisy or too near the margin to settle"
    qualifier = "at least" if comparison.ratio.low is None else "about"
    return f"{verdict}: needs {qualifier} {comparison.rounds_to_settle} rounds"


def comparisons_table(comparisons: Sequence[Comparison]) -> Table:
    rows = [
        [
            comparison.other_case,
            comparison.axis,
            comparison.other,
            comparison.baseline,
            number(comparison.ratio.value),
            span(comparison.ratio.low, comparison.ratio.high),
            _verdict(comparison),
            ", ".join(
                f"{change.what.replace('_', ' ')} {change.other or 'not given'} against "
                f"{change.baseline or 'not given'}"
                for change in comparison.also_differs
            ),
        ]
        for comparison in comparisons
    ]
    header = ["case", "axis", "value", "against", ">ratio", "95% interval", "verdict"]
    if any(comparison.also_differs for comparison in comparisons):
        return Table([*header, "what else differs"], rows)
    return Table(header, [row[:-1] for row in rows])


def kernels_table(cases: Sequence[CaseResult]) -> Table:
    """List each case's kernels, if the cases differ in them or something was compiled."""
    ran = [case for case in cases if case.kernels]
    is_plain = len({case.kernels for case in ran}) == 1 and not any(case.compile_seconds for case in ran)
    rows = [
        [
            case.id,
            case.kernels,
            "channels last" if case.evidence["applied"].get("channels_last") else "channels first",
            case.evidence["applied"].get("compiler") or "-",
            number(case.longest_compile_seconds),
        ]
        for case in ran
    ]
    return Table(
        ["case", "kernels", "layout", "compiler", ">longest first step, s"], [] if is_plain else rows
    )


def subscores_table(report: Report) -> Table:
    subscores = [
        [tag, number(score.value), span(score.low, score.high), score_axes(entry)]
        for entry in report.scores
        for tag, score in entry.subscores.items()
    ]
    return Table(["tag", ">score", "95% interval", ""], subscores if report.score else [])


def _cases(report: Report) -> Blocks:
    table = _cases_table(report.cases)
    return [
        table if len(table.rows) <= _MAX_OPEN_ROWS else Collapsed(f"All {len(table.rows):,} cases", table)
    ]


SECTIONS = (
    Section("Notes", note_blocks, runs="all"),
    Section("Cases", _cases, chart=lambda report: charts.leading(report.cases), caption=charts.DOTS_CAPTION),
    Section(
        "Comparisons",
        lambda report: [comparisons_table(report.comparisons), *method_sentences(report)],
        chart=charts.ratios,
        caption=charts.RATIOS_CAPTION,
    ),
    Section("Subscores", lambda report: [subscores_table(report)]),
    Section(
        "Other metrics",
        lambda report: [metrics_table(report)],
        in_brief=lambda report: all(case.is_unverified for case in report.cases),
    ),
    Section("Kernels and compiling", lambda report: [kernels_table(report.cases)]),
)
