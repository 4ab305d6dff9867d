from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmark.cli.output import Format, Output, deliver

if TYPE_CHECKING:
    from trainmark.analysis.report import Report


def read_report(path: Path) -> "Report":
    from trainmark.analysis.group import make_group_report
    from trainmark.analysis.report import make_report
    from trainmark.store.group import open_runs, read_group

    group, runs = read_group(path), [folder.read() for folder in open_runs(path)]
    return (
        make_group_report(str(path.expanduser().absolute()), group, runs) if group else make_report(runs[0])
    )


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, finished or not.")],
    format_name: Format = "text",
    output: Output = None,
) -> None:
    """Show the results of a run."""
    from trainmark.present.report import REPORT

    deliver(REPORT.render(read_report(run), format_name), output)
