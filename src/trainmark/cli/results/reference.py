"""The `reference` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainmark.cli.output import Output, deliver


def reference(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Good runs; three or more give a spread.")
    ],
    output: Output = None,
    metric_names: Annotated[
        list[str] | None,
        typer.Option("--metric", metavar="NAME,...", help="The metrics to write. By default, the rate."),
    ] = None,
    two_sided: Annotated[
        bool, typer.Option("--two-sided", help="Also fail a result that is much better than these runs.")
    ] = False,
) -> None:
    """Write a reference file from good runs."""
    from trainmark.analysis.metrics.registry import RATE, find_metric, own_metrics
    from trainmark.analysis.regression.tolerances import MIN_RUNS_FOR_A_SPREAD, make_references
    from trainmark.plan.files.references import as_toml
    from trainmark.store.group import read_group
    from trainmark.store.sharing.archive import read_run
    from trainmark.worker.status import Origin

    names = [name for value in metric_names or [RATE.name] for name in value.split(",")]
    distinct = dict.fromkeys(path.resolve() for path in runs)
    good_runs = []
    for path in distinct:
        group = read_group(path)
        good_runs += [read_run(path / job) for job in group.runs] if group else [read_run(path)]
    manifests = [run.manifest for run in good_runs]
    named = (find_metric(name, manifests=manifests) for name in names)
    metrics = list({metric.name: metric for metric in named}.values())
    for run in good_runs:
        planned = run.manifest.setup.cases if run.manifest.setup else []
        trials = (
            trial for case in planned if case.origin != Origin.MEASURED for trial in run.trials[case.id]
        )
        if any(trial.observation and trial.observation.cut_short for trial in trials):
            print(
                f"{run.path} has a log that is cut short, so its rate covers only part of the training.",
                file=sys.stderr,
            )
    cases = (case for manifest in manifests if manifest.setup for case in manifest.setup.cases)
    external = [case for case in cases if case.origin != Origin.MEASURED]
    notes: list[str] = []
    references = make_references(good_runs, metrics, notes, two_sided)
    if len(distinct) < MIN_RUNS_FOR_A_SPREAD:
        notes.append(
            f"Fewer than {MIN_RUNS_FOR_A_SPREAD} runs do not show how much runs vary, "
            "so the bounds are a default that a good run may miss."
        )
    for note in notes:
        print(note, file=sys.stderr)
    is_verified = not any(
        metric is RATE or metric.in_logs or any(metric.name in own_metrics(case) for case in external)
        for metric in metrics
        if external
    )
    deliver(as_toml(references, len(distinct), is_verified, notes), output)
