import contextlib
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from trainmark.cli import options as shared
from trainmark.cli.check import conclude, load_early
from trainmark.cli.options import PLAN, WHERE, given, takes
from trainmark.cli.output import NOT_OK, STOPPED, Format, deliver
from trainmark.cli.report import save_page
from trainmark.errors import UserError


@takes({**PLAN, **WHERE})
def run(
    plan: shared.PlanFile = None,
    out: shared.Out = None,
    resume: shared.Resume = None,
    retry_failed: shared.RetryFailed = False,
    reference: shared.ReferenceFile = None,
    junit: shared.Junit = None,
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

    options = given(options)
    shared.check_resume(resume, retry_failed, {**options, "plan": plan, "out": out, "dry_run": dry_run})
    if dry_run:
        _preview(options, plan, format_name)
        return
    stop = Stop().listen()  # first: a scheduler's warning can come within seconds

    from trainmark.analysis.report import make_report
    from trainmark.launch.cluster import find_cluster
    from trainmark.launch.driver import continue_run
    from trainmark.plan import files, selection
    from trainmark.plan.plan import Plan
    from trainmark.plan.request import make_plan
    from trainmark.plan.suite import load_suite
    from trainmark.present.progress import make_progress
    from trainmark.store.folder import RunFolder

    references, passed = load_early(reference, junit), False
    if resume:
        folder = RunFolder.open(resume)
        folder.require_own()
        manifest, moved = folder.manifest(), files.from_options(Plan, options)
        hosts_are_old = manifest.setup is not None and not moved.hosts
        cluster = find_cluster(manifest.plan.model_copy(update=moved.given()), hosts_are_old=hosts_are_old)
    else:
        wanted = make_plan(options, plan)
        suite, cluster = load_suite(wanted.suite), find_cluster(wanted)
        selection.select(wanted, suite)
        folder = RunFolder.create(out or (Path(wanted.out) if wanted.out else None), wanted, suite)

    stopped = None
    with contextlib.closing(make_progress()) as progress:
        try:
            continue_run(folder, cluster, stop, progress, retry_failed)
        except StoppedError as error:
            stopped = error
        except UserError:
            if not resume and folder.manifest().setup is None:
                folder.discard()
            raise
    report = make_report(folder.read())
    progress.say(save_page(report))
    with contextlib.suppress(*([UserError] if stopped else [])):  # the terminal may be what went
        passed = conclude(report, references, junit, format_name)
    if not report.complete:
        cause = stopped or "Trials of hosts that were not given are left"
        progress.say(f"{cause}. Continue with: trainmark run --resume {shlex.quote(str(folder.path))}")
        raise typer.Exit(STOPPED)
    raise typer.Exit(0 if passed else NOT_OK)


def _preview(options: dict[str, Any], plan_file: Path | None, format_name: str) -> None:
    from trainmark.launch.cluster import find_cluster
    from trainmark.launch.fleet import Fleet
    from trainmark.launch.networks import trace_networks
    from trainmark.launch.planning import input_folders, make_setup
    from trainmark.launch.workshop import temporary_workshop
    from trainmark.plan.request import make_plan
    from trainmark.plan.suite import load_suite
    from trainmark.present.listing import PREVIEW, make_preview

    plan = make_plan(options, plan_file)
    suite = load_suite(plan.suite)
    with temporary_workshop(find_cluster(plan), input_folders(plan, suite)) as workshop:
        setup = make_setup(plan, suite, fleet := Fleet(workshop))
        fleet.share(setup.sources)
        trace_networks(fleet, setup, plan, [(case, 1) for case in setup.cases], lambda message: None)
    deliver(PREVIEW.render(make_preview(setup), format_name))
