"""Generated runs of probes, whose first process has chosen details."""

import dataclasses

from runs import platform, write_run

from trainmark.analysis.report import make_report


def probe_report(path, details, gpus=8, rate=lambda case: 1e11, host=None, **options):
    """`details(case, round)` gives what the first process recorded."""
    run = write_run(path, lambda case, number: rate(case), host or platform(gpus=gpus), **options).read()

    def with_details(case, trial):
        first, *others = trial.measurements
        first = dataclasses.replace(first, details=details(case, trial.round))
        return dataclasses.replace(trial, measurements=[first, *others])

    trials = {
        case.id: [with_details(case, trial) for trial in run.trials[case.id]]
        for case in run.manifest.setup.cases
    }
    return make_report(dataclasses.replace(run, trials=trials))
