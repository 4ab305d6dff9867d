"""The `history` command."""

import contextlib
import datetime
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmark.cli.output import NOT_OK, Format, Output, deliver
from trainmark.errors import UserError

if TYPE_CHECKING:
    from trainmark.analysis.metrics.registry import Direction
    from trainmark.analysis.regression.history import History, RunSamples
    from trainmark.store.folder import RunFolder
    from trainmark.store.records import Manifest


def _manifests(runs: Sequence["RunFolder"]) -> Iterator["Manifest"]:
    for run in runs:
        with contextlib.suppress(UserError):  # such a run is reported when it is sampled
            yield run.manifest()


def _sample(metric_name: str, better: "Direction", path: Path) -> "RunSamples | str":
    """Return what a history needs of a run, or the reason that it cannot be read."""
    from trainmark.analysis.metrics.registry import RATE, named_metric
    from trainmark.analysis.overview import make_overview
    from trainmark.analysis.regression.history import sample_run
    from trainmark.store.folder import RunFolder
    from trainmark.store.skimming import skim

    try:
        folder = RunFolder.open(path)
        run = skim(folder) if metric_name == RATE.name else folder.read()
    except UserError as error:
        return str(error)
    metric = named_metric(metric_name, better)
    return sample_run(run, make_overview(run, metric), metric)


def history(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of runs.")],
    format_name: Format = "text",
    output: Output = None,
    metric_name: Annotated[
        str, typer.Option("--metric", metavar="NAME", help="The metric to follow, such as peak_memory_bytes.")
    ] = "rate",
    fail_on_alarm: Annotated[
        bool,
        typer.Option(
            "--fail-on-alarm", help="Exit 1 if the latest run has an alarm for the worse, or lost a case."
        ),
    ] = False,
) -> None:
    """Show each case over time, with its steps and alarms."""
    from trainmark.analysis.metrics.registry import find_metric
    from trainmark.analysis.regression.history import join_samples
    from trainmark.present.html.between import history_page
    from trainmark.present.views.history import HISTORY
    from trainmark.store.folder import find_runs
    from trainmark.store.many_runs import read_each

    runs = list(find_runs(folder))
    metric, paths = find_metric(metric_name, manifests=_manifests(runs)), [run.path for run in runs]
    skipped: list[str] = []
    lost: list[tuple[float, str]] = []  # the time of each run that has no results, and why

    def readable() -> Iterator["RunSamples"]:
        for path, found in zip(
            paths, read_each(functools.partial(_sample, metric.name, metric.better), paths), strict=True
        ):
            if isinstance(found, str):
                skipped.append(found)
                lost.append((path.stat().st_mtime, found))
                continue
            if not found.has_begun:
                lost.append(
                    (datetime.datetime.fromisoformat(found.created).timestamp(), f"{found.run} never began.")
                )
            yield found

    result = join_samples(readable(), skipped, metric)
    if not result.series:
        raise UserError(
            f"{folder} holds no run with results. {' '.join(skipped[:1]) or 'Give a folder of runs.'}"
        )
    deliver(HISTORY.render(result, format_name, history_page), output)
    if fail_on_alarm:
        _fail_on_alarm(result, lost)


def _fail_on_alarm(result: "History", lost: list[tuple[float, str]]) -> None:
    from trainmark.present.document import names, plain

    if unjudged := [series.case for series in result.in_latest_run if not series.can_alarm]:
        print(plain(f"Too few earlier runs to raise an alarm for {names(unjudged)}."), file=sys.stderr)
    for series in result.regressions:
        last = series.points[-1]
        print(plain(f"ALARM in {last.run}: {series.case}: {last.fault or last.alarm}"), file=sys.stderr)
    latest = result.in_latest_run[0].points[-1].timestamp
    later = [why for timestamp, why in lost if timestamp >= latest]
    for why in later:
        print(plain(f"ALARM: a later run has no results: {why}"), file=sys.stderr)
    if result.regressions or later:
        raise typer.Exit(NOT_OK)
