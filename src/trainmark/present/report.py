"""A run's report as text, Markdown and CSV."""

from trainmark.analysis.report import Report
from trainmark.plan.cases import CSV_AXES, LAST_CSV_AXES, LATER_CSV_AXES
from trainmark.present.document import Document, Table
from trainmark.present.formats import View
from trainmark.present.sections import SECTIONS
from trainmark.present.sections.communication import COMMUNICATION_COLUMNS, communication_cells
from trainmark.present.sections.external import verification_of
from trainmark.present.sections.hardware import HARDWARE_COLUMNS, hardware_cells, mfu_of
from trainmark.present.sections.headline import text_opening
from trainmark.present.tidying import short_names, tidied


def _document(report: Report) -> Document:
    sections = (block for section in SECTIONS for block in section.for_text(report))
    return [*tidied([*text_opening(report), *sections], short_names(report))]


def _sheet(report: Report) -> Table:
    header = ["id", "workload", "weight", "status", "reason", *CSV_AXES]
    header += ["unit", "rate", "low", "high", "rounds"]
    rows = [
        [
            case.id,
            case.workload,
            case.weight,
            case.status,
            case.reason,
            *map(case.axes.stated().get, CSV_AXES),
            case.unit,
            *(vars(case.rate).values() if case.rate else [None] * 3),
            len(case.rates),
            case.data_wait,
            case.threads,
            *communication_cells(case),
            *hardware_cells(case),
            case.origin,
            verification_of(case),
            case.cut_short,
            mfu_of(case),
            *map(case.axes.stated().get, LATER_CSV_AXES),
            case.expectation.verdict if case.expectation else None,
            case.inference,
            *map(case.axes.stated().get, LAST_CSV_AXES),
        ]
        for case in report.cases
    ]
    header += ["data_wait", "threads", *COMMUNICATION_COLUMNS, *HARDWARE_COLUMNS]
    header += ["origin", "verification", "cut_short", "mfu", *LATER_CSV_AXES, "expectation"]
    header += ["inference", *LAST_CSV_AXES]
    return Table(header, rows)


REPORT = View(_document, _sheet)
