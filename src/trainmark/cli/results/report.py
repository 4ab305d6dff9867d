"""The `report` command, and the functions with which other commands show a report."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmark.cli.options import Weights
from trainmark.cli.output import Format, Full, Output, deliver
from trainmark.errors import UserError
from trainmark.present.html.requirements import MissingPackageError, require_packages

if TYPE_CHECKING:
    from trainmark.analysis.report import Report


def read_report(path: Path, suite: str | None = None) -> "Report":
    """Return the report of a run folder, an archive or a group of runs, with `suite`'s weights if given."""
    from trainmark.analysis.compare.reweight import reweigh
    from trainmark.analysis.group import make_group_report
    from trainmark.analysis.report import make_report
    from trainmark.plan.files.suite import load_suite
    from trainmark.store.group import read_group
    from trainmark.store.sharing.archive import read_run

    group = read_group(path)
    runs = [read_run(path / name) for name in group.runs] if group else [read_run(path)]
    weights = load_suite(suite) if suite else None
    runs = [reweigh(run, weights) for run in runs] if weights else runs
    return make_group_report(str(path.absolute()), group, runs) if group else make_report(runs[0])


def render_report(run_report: "Report", format_name: str, is_full: bool = False) -> str | Iterable[str]:
    """Return a report in an output format. Text is short unless it is full, and JSON comes in pieces."""
    from trainmark.present.brief import brief
    from trainmark.present.document import as_text
    from trainmark.present.formats import JsonPieces
    from trainmark.present.html.run import page_of
    from trainmark.present.report import REPORT
    from trainmark.store.sharing.archive import opened

    if format_name == "text" and not is_full:
        return as_text(brief(run_report))
    if format_name == "json":
        return JsonPieces(run_report)
    path = Path(run_report.run)
    if format_name == "html" and path.is_file():
        with opened(path) as folder:
            return REPORT.render(run_report, format_name, lambda _: page_of(run_report, folder.path))
    return REPORT.render(run_report, format_name, lambda _: page_of(run_report, path))


def save_page(run_report: "Report") -> str:
    """Write report.html into the run's folder, and return a message that says where it is.

    If the page cannot be written, the message says why. The run's results do not depend on the page.
    """
    from trainmark.store.atomic_io import write_whole

    target = Path(run_report.run, "report.html")
    command = shlex.join(["trainmark", "report", run_report.run, "--format", "html", "--output", str(target)])
    try:
        require_packages()
        write_whole(target, str(render_report(run_report, "html")).encode(), sync=False)
    except MissingPackageError as error:
        return f"The results are saved, but report.html is not. {error} Then run `{command}`."
    except Exception as error:
        return f"{target} could not be written ({error}). Try `{command}`."
    return f"The report is in {target}"


def _csv_of_runs(paths: list[Path], suite: str | None) -> str:
    from trainmark.present.document import plain
    from trainmark.present.formats import as_csv
    from trainmark.present.several_runs import run_names, sheet_of_runs

    seen: dict[str, Path] = {}
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            raise UserError(f"{seen[real]} and {path} are the same run. Give each once.")
        seen[real] = path

    def reports() -> Iterator[tuple[str, "Report"]]:  # one at a time, as a fleet's report is large
        for name, path in zip(run_names(paths), paths, strict=True):
            run_report = read_report(path, suite)
            if not run_report.has_begun:
                print(plain(f"{path} has not begun, so it has no rows."), file=sys.stderr)
            yield name, run_report

    return as_csv(sheet_of_runs(reports()))


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, finished or not, or an archive.")],
    more: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN]...", help="With --format csv: more runs, for one table of them all."),
    ] = None,
    suite: Weights = None,
    full: Full = False,
    format_name: Format = "text",
    output: Output = None,
) -> None:
    """Show the results of a run."""
    if more and format_name != "csv":
        raise UserError(
            "Several runs make one table only with --format csv. Add that, or use `trainmark compare` "
            "for two runs and `trainmark history` for many."
        )
    if more:
        deliver(_csv_of_runs([run, *more], suite), output)
        return
    deliver(render_report(read_report(run, suite), format_name, full), output)
