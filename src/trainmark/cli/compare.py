from pathlib import Path
from typing import Annotated

import typer

from trainmark.cli.output import Format, Output, deliver


def compare(
    baseline: Annotated[Path, typer.Argument(metavar="RUN", help="The baseline's run folder.")],
    other: Annotated[Path, typer.Argument(metavar="RUN", help="The run to set against it.")],
    format_name: Format = "text",
    output: Output = None,
) -> None:
    """Compare two runs, case by case and by score."""
    from trainmark.analysis.between import compare_runs
    from trainmark.present.comparison import COMPARISON
    from trainmark.store.folder import RunFolder

    runs = compare_runs(RunFolder.open(baseline).read(), RunFolder.open(other).read())
    deliver(COMPARISON.render(runs, format_name), output)
