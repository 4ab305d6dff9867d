import contextlib
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from trainmark.cli.options import PLAN, given, takes
from trainmark.cli.output import NOT_OK, STOPPED, Format, deliver
from trainmark.errors import UserError


@takes(PLAN)
def run(
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="These options in a TOML file.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. [default: a new one in trainmark-runs]"),
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Run what a stopped run has left.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the cases and an estimate of time.")
    ] = False,
    format_name: Format = "text",
    **options: Any,
) -> None:
    """Train workloads in shuffled rounds, verify each trial, and report.

    An axis takes a comma list, and its first value is the baseline that the others are compared with.
    """
    from trainmark.launch.signals import Stop, StoppedError

    if dry_run and not resume:
        _preview(given(options), plan, format_name)
        return
    stop = Stop().listen()  # first: a scheduler's warning can come within seconds

    from trainmark.analysis.report import make_report
    from trainmark.launch.driver import continue_run
    from trainmark.plan import selection
    from trainmark.plan.plan import make_plan
    from trainmark.plan.suite import load_suite
    from trainmark.present.progress import make_progress
    from trainmark.present.report import REPORT
    from trainmark.store.folder import RunFolder

    if resume:
        if extra := given({**options, "plan": plan, "out": out, "dry-run": dry_run}):
            raise UserError(
                f"--resume continues a run as it was planned, so it takes no {', '.join(extra)}. "
                "Leave that out."
            )
        folder = RunFolder.open(resume)
        folder.require_own()
    else:
        wanted = make_plan(given(options), plan)
        suite = load_suite(wanted.suite)
        selection.select(wanted, suite)
        folder = RunFolder.create(out, wanted, suite)

    stopped = None
    with contextlib.closing(make_progress()) as progress:
        try:
            continue_run(folder, stop, progress)
        except StoppedError as error:
            stopped = error
        except UserError:
            if not resume and folder.manifest().setup is None:
                folder.discard()
            raise
    report = make_report(folder.read())
    with contextlib.suppress(*([OSError] if stopped else [])):  # the terminal may be what went
        deliver(REPORT.render(report, format_name))
    if stopped and not report.complete:
        progress.say(f"{stopped}. Continue with: trainmark run --resume {shlex.quote(str(folder.path))}")
        raise typer.Exit(STOPPED)
    raise typer.Exit(0 if report.passed else NOT_OK)


def _preview(options: dict[str, Any], plan_file: Path | None, format_name: str) -> None:
    from trainmark.launch.planning import make_setup
    from trainmark.launch.workshop import temporary_workshop
    from trainmark.plan.plan import make_plan
    from trainmark.plan.suite import load_suite
    from trainmark.present.listing import PREVIEW, make_preview

    plan = make_plan(options, plan_file)
    suite = load_suite(plan.suite)
    with temporary_workshop() as workshop:
        setup = make_setup(plan, suite, workshop, workshop.probe())
    deliver(PREVIEW.render(make_preview(setup), format_name))
