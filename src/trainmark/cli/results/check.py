"""The `check` command, and the check that `run` and `submit` make with --reference."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmark.cli.options import Junit
from trainmark.cli.output import NOT_OK, Format, deliver
from trainmark.cli.results.report import render_report
from trainmark.errors import UserError

if TYPE_CHECKING:
    from trainmark.analysis.regression.references import Verdict
    from trainmark.analysis.report import Report
    from trainmark.plan.files.references import Reference


def check(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, an archive, or a folder of several jobs.")
    ],
    reference: Annotated[Path, typer.Option(metavar="FILE", help="The reference file.")],
    junit: Junit = None,
    format_name: Format = "text",
) -> None:
    """Check a run against references."""
    from trainmark.analysis.regression.references import load_checked_references
    from trainmark.present.views.checks import VERDICT

    verdict = judge(run, load_checked_references(reference), junit)
    deliver(VERDICT.render(verdict, format_name))
    raise typer.Exit(0 if verdict.passed else NOT_OK)


def judge(run: Path, references: list["Reference"], junit: Path | None) -> "Verdict":
    """Check the run or the jobs at a path, and write JUnit XML if a file for it is given."""
    from trainmark.analysis.regression import references as analysis
    from trainmark.present.views.checks import as_junit
    from trainmark.store.group import read_group
    from trainmark.store.sharing.archive import read_run

    if group := read_group(run):
        verdict = analysis.check_jobs(
            str(run.absolute()), {job: read_run(run / job) for job in group.runs}, references
        )
    else:
        verdict = analysis.check(read_run(run), references)
    if junit:
        deliver(as_junit(verdict), junit)
    return verdict


def load_references(reference: Path | None, junit: Path | None) -> list["Reference"] | None:
    """Load the reference file, or return None if none was given.

    Call this before a run starts, so that a mistake in the file does not waste the run.
    """
    from trainmark.analysis.regression.references import load_checked_references

    if junit and not reference:
        raise UserError("--junit reports on a check. Give --reference FILE too.")
    return load_checked_references(reference) if reference else None


def report_and_check(
    report: "Report",
    references: list["Reference"] | None,
    junit: Path | None,
    format_name: str,
    is_full: bool,
) -> bool:
    """Print a run's report, and its check if there are references. Return whether everything passed."""
    from trainmark.present.formats import as_json, as_plain
    from trainmark.present.html.run import checked_page
    from trainmark.present.report import REPORT
    from trainmark.present.views.checks import VERDICT

    if references is None:
        deliver(render_report(report, format_name, is_full))
        return report.passed
    verdict = judge(Path(report.run), references, junit)
    if format_name == "json":
        deliver(as_json({**as_plain(report), "check": verdict}))
    elif format_name == "html":
        deliver(REPORT.render(report, format_name, lambda _: checked_page(report, verdict)))
    else:
        if format_name != "csv":
            deliver(render_report(report, format_name, is_full))
            deliver("\n")
        deliver(VERDICT.render(verdict, format_name))
    return report.passed and verdict.passed
