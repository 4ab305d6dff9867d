"""The one table of a short report."""

from collections.abc import Sequence

from trainmark.analysis.compare.paired import Comparison
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.present.answer.comparisons import times
from trainmark.present.answer.result import asked_comparisons
from trainmark.present.document import (
    WIDTH,
    Document,
    Table,
    count,
    number,
    shown_verdict,
    span,
    text_width,
    without_empty_columns,
)
from trainmark.present.names import case_names, describe_value
from trainmark.present.sections.external import status_of
from trainmark.present.sections.hardware import mfu_of
from trainmark.present.sections.node_health import cases_table
from trainmark.worker.status import Status

_MAX_ROWS = 60
# The columns that go first if the table is too wide. --full has them all.
_DISPENSABLE = (">MFU", ">waits for input", "95% interval")


def _ratio_cells(comparison: Comparison | None) -> dict[str, str]:
    if not comparison:
        return {}
    ratio = comparison.ratio
    interval = (
        "" if ratio.low is None or ratio.high is None else f" ({times(ratio.low)} to {times(ratio.high)})"
    )
    return {
        "against": describe_value(comparison.axis, comparison.baseline),
        "ratio": times(ratio.value) + interval,
        "verdict": shown_verdict(comparison.verdict, comparison.may_be_chance),
    }


def _cells(case: CaseResult, name: str) -> dict[str, str]:
    rate, mfu = case.rate, mfu_of(case)
    return {
        "case": name,
        ">rate": number(rate.value if rate else None),
        "unit": case.unit,
        "95% interval": span(rate.low, rate.high) if rate else "-",
        "status": status_of(case),
        ">MFU": "" if mfu is None else f"{mfu:.1%}",
        ">waits for input": f"{case.data_wait:.0%}" if (case.data_wait or 0) >= 0.005 else "",
    }


def _table(rows: Sequence[dict[str, str]], header: Sequence[str]) -> Table:
    return without_empty_columns(Table(header, [[row.get(name, "") for name in header] for row in rows]))


def _rates(report: Report, cases: Sequence[CaseResult]) -> Table:
    names = case_names(report.cases)
    compared = {comparison.other_case: comparison for comparison in asked_comparisons(report)}
    rows = [{**_cells(case, names[case.id]), **_ratio_cells(compared.get(case.id))} for case in cases]
    header = list(dict.fromkeys(name for row in rows for name in row))
    if all(case.status == Status.OK for case in cases) and len({row["status"] for row in rows}) == 1:
        header.remove("status")  # the sentences above the table say it
    if len(units := {case.unit for case in cases}) == 1:
        header.remove("unit")
        header[1] = f">{units.pop()}"
        rows = [{**row, header[1]: row[">rate"]} for row in rows]
    if len(baselines := {row["against"] for row in rows if "against" in row}) == 1:
        title = f"ratio to {baselines.pop()}"
        header = [title if name == "ratio" else name for name in header if name != "against"]
        rows = [{**row, title: row.get("ratio", "")} for row in rows]
    for name in _DISPENSABLE:
        if text_width(_table(rows, header)) > WIDTH and (compared or name != "95% interval"):
            header.remove(name)
    return _table(rows, header)


def main_table(report: Report) -> Document:
    """Return the rates of the cases. A single case needs no table, as the answer has its rate."""
    if report.fleet:
        return [cases_table(report)]
    if len(report.cases) == 1 and mfu_of(report.cases[0]) is None:
        return []
    blocks: Document = [_rates(report, report.cases[:_MAX_ROWS])]
    if (more := len(report.cases) - _MAX_ROWS) > 0:
        blocks.append(f"--full has {count(more, 'more case')}.")
    if any(comparison.paired for comparison in asked_comparisons(report)):
        blocks.append(
            "A ratio is the median of the rounds' own ratios, so it can differ from that of the rates."
        )
    return blocks
