"""Results as data frames. This is the only module that needs pandas."""

import enum
import math
import shlex
import sys
from typing import TYPE_CHECKING

from trainmark.analysis.metrics.registry import METRICS, RATE
from trainmark.analysis.report import Report
from trainmark.plan.cases import UNSTATED
from trainmark.present.document import Table

if TYPE_CHECKING:
    import pandas


def trials_sheet(report: Report) -> Table:
    """Return a row for each trial that has ended, with its case's axes and its own value of each metric."""
    own = (name for case in report.cases for trial in case.rounds for name in trial.metrics)
    metrics = [name for name in dict.fromkeys([*METRICS, *own]) if name != RATE.name]
    header = ["id", "workload", "round", "status", "reason", "rate", "unit", *vars(UNSTATED)]
    header += ["hosts", "leg", "interleaved", "origin"]
    header += [f"metric.{name}" if name in header else name for name in metrics]
    rows = [
        [
            case.id,
            case.workload,
            trial.round,
            trial.status,
            trial.reason,
            trial.rate,
            case.unit,
            *case.axes.stated().values(),
            ",".join(trial.hosts) or None,
            trial.leg,
            trial.interleaved,
            case.origin,
            *map(trial.metrics.get, metrics),
        ]
        for case in report.cases
        for trial in case.rounds
    ]
    return Table(header, rows)


def _cell(value: object) -> object:
    """Return NaN for an empty cell, as `read_csv` does, so that a column with no value can be plotted too."""
    if value is None or value == "":
        return math.nan
    return value.value if isinstance(value, enum.Enum) else value


def as_frame(table: Table) -> "pandas.DataFrame":
    try:
        import pandas
    except ModuleNotFoundError as error:
        if error.name != "pandas":
            raise
        command = shlex.join([sys.executable, "-m", "pip", "install", "pandas"])
        raise ModuleNotFoundError(
            f"to_pandas needs pandas. Install it with `{command}`.", name="pandas"
        ) from None
    return pandas.DataFrame([[*map(_cell, row)] for row in table.rows], columns=list(table.header))
