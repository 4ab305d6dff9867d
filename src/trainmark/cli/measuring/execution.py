"""The steps shared by the commands that start or continue a run.

The commands import this module late, because it is slow to import.
"""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from trainmark.analysis.report import Report, make_report
from trainmark.cli.output import STOPPED
from trainmark.cli.results.report import save_page
from trainmark.errors import UserError
from trainmark.launch.cluster import Cluster, find_cluster
from trainmark.launch.driver import continue_run
from trainmark.launch.signals import Stop, StoppedError
from trainmark.plan import selection
from trainmark.plan.files import validation
from trainmark.plan.files.suite import load_suite
from trainmark.plan.options.plan import Plan
from trainmark.present.progress import PlainProgress, make_progress
from trainmark.store.folder import RunFolder


def begin(plan: Plan, out: Path | None) -> tuple[RunFolder, Cluster]:
    """Check a plan, create its run folder, and return the folder and the cluster to run on."""
    suite, cluster = load_suite(plan.suite), find_cluster(plan)
    selection.select(plan, suite)
    return RunFolder.create(out or (Path(plan.out) if plan.out else None), plan, suite), cluster


def reopen(path: Path, options: Mapping[str, Any], trust: bool) -> tuple[RunFolder, Cluster]:
    """Open a run to resume it, and return its folder and the cluster to run on.

    `options` override the saved plan in finding the cluster.
    """
    folder = RunFolder.open(path)
    folder.require_own(trust)
    manifest, overrides = folder.manifest(), validation.from_options(Plan, options)
    hosts_are_old = manifest.setup is not None and not overrides.hosts
    return folder, find_cluster(
        manifest.plan.model_copy(update=overrides.given()), hosts_are_old=hosts_are_old
    )


def finish_run(
    folder: RunFolder, cluster: Cluster, stop: Stop, progress: PlainProgress, *, is_new: bool, retry: bool
) -> tuple[Report, StoppedError | None]:
    """Run the remaining trials and save the HTML report. Return the report, and any cause of an early end."""
    stopped = None
    with contextlib.closing(progress):
        try:
            continue_run(folder, cluster, stop, progress, retry)
        except StoppedError as error:
            stopped = error
        except UserError:
            if is_new:
                folder.discard()
            raise
    report = make_report(folder.read())
    progress.say(save_page(report))
    return report, stopped


def why_unfinished(stopped: StoppedError | None) -> str:
    """Say why a run is not complete after `finish_run`."""
    return str(stopped or "Trials remain for hosts that were not given")


@contextlib.contextmanager
def execute_run(
    folder: RunFolder, cluster: Cluster, stop: Stop, *, is_new: bool, retry: bool = False
) -> Iterator[Report]:
    """Run the remaining trials, save the HTML report, and yield the report to be shown.

    If the run is unfinished, this then prints the command that continues it, and exits.
    """
    progress = make_progress()
    report, stopped = finish_run(folder, cluster, stop, progress, is_new=is_new, retry=retry)
    with contextlib.suppress(*([UserError] if stopped else [])):  # the terminal may have been closed
        yield report
    if not report.complete:
        cause = why_unfinished(stopped)
        command = "selftest" if folder.manifest().plan.twins else "run"
        progress.say(f"{cause}. Continue with: trainmark {command} --resume {shlex.quote(str(folder.path))}")
        raise typer.Exit(STOPPED)
