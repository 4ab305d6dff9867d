from pathlib import Path
from typing import Annotated

import typer

from trainmark.cli.output import Format, Output, deliver


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, finished or not.")],
    format_name: Format = "text",
    output: Output = None,
) -> None:
    """Show the results of a run."""
    from trainmark.analysis.report import make_report
    from trainmark.present.report import REPORT
    from trainmark.store.folder import RunFolder

    deliver(REPORT.render(make_report(RunFolder.open(run).read()), format_name), output)
