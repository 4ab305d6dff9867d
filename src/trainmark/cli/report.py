from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmark.cli.options import Weights
from trainmark.cli.output import Format, Output, deliver

if TYPE_CHECKING:
    from trainmark.analysis.report import Report


def read_report(path: Path, suite: str | None = None) -> "Report":
    from trainmark.analysis.group import make_group_report
    from trainmark.analysis.report import make_report
    from trainmark.analysis.weights import reweigh
    from trainmark.plan.suite import load_suite
    from trainmark.store.archive import read_run
    from trainmark.store.group import read_group

    group = read_group(path)
    runs = [read_run(path / name) for name in group.runs] if group else [read_run(path)]
    runs = [reweigh(run, load_suite(suite)) for run in runs] if suite else runs
    return (
        make_group_report(str(path.expanduser().absolute()), group, runs) if group else make_report(runs[0])
    )


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, finished or not, or an archive.")],
    suite: Weights = None,
    format_name: Format = "text",
    output: Output = None,
) -> None:
    """Show the results of a run."""
    from trainmark.present.report import REPORT

    deliver(REPORT.render(read_report(run, suite), format_name), output)
