"""The cases of several runs in one CSV table."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainmark.analysis.report import Report
from trainmark.present.document import Table
from trainmark.present.report import REPORT


def run_names(paths: Sequence[Path]) -> list[str]:
    """Return each path's last part or, if two of those are equal, each path from the folder above all."""
    whole = [os.path.abspath(path) for path in paths]
    names = [*map(os.path.basename, whole)]
    if len(set(names)) == len(names):
        return names
    above = os.path.commonpath([*map(os.path.dirname, whole)])
    return [os.path.relpath(path, above) for path in whole]


def sheet_of_runs(reports: Iterable[tuple[str, Report]]) -> Table:
    """Return the rows of each run's own CSV, with its name and the time that it was created added last."""
    header: Sequence[str] = ()
    rows = []
    for name, report in reports:
        sheet = REPORT.sheet(report)
        header = sheet.header
        rows += [[*row, name, report.created] for row in sheet.rows]
    return Table([*header, "run", "created"], rows)
