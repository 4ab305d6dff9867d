"""The little of a run's report that a history and a list of runs show, at a fraction of the report's cost."""

import math
from collections.abc import Sequence

from trainmark.analysis import stats
from trainmark.analysis.compare.paired import compare_cases
from trainmark.analysis.local_modules import with_edits_invalid
from trainmark.analysis.metrics import registry
from trainmark.analysis.metrics.peaks import Peaks
from trainmark.analysis.metrics.registry import RATE, Metric, MetricSource
from trainmark.analysis.report import Report, SuiteName, is_complete, make_report
from trainmark.analysis.results import CaseResult, RoundResult, summarise, trial_rate
from trainmark.analysis.score import score_entry
from trainmark.plan.cases import Case
from trainmark.plan.options.plan import Plan
from trainmark.store.records import FORMAT, Run, Trial
from trainmark.store.skimming import is_only_of_rates
from trainmark.worker.status import Status


def _round(case: Case, trial: Trial, plan: Plan, peaks: Peaks, metric: Metric) -> RoundResult | None:
    """Return a trial's rate and metric, or None if it lacks one."""
    if trial.ending.status != Status.OK:
        return None
    rate = trial_rate(case, trial.measurements)
    value = rate if metric is RATE else metric.read(MetricSource(case, trial, rate, plan, peaks))
    if value is None or not (math.isfinite(value) and math.isfinite(rate)):
        return None
    return RoundResult(
        trial.round,
        trial.ending.leg,
        Status.OK,
        None,
        rate,
        [],
        trial.folder,
        {RATE.name: rate, metric.name: value},
        interleaved=any(measurement.window.slices for measurement in trial.measurements),
    )


def _result(
    case: Case, device: str, trials: Sequence[Trial], plan: Plan, peaks: Peaks, metric: Metric
) -> CaseResult:
    rounds = [found for trial in trials if (found := _round(case, trial, plan, peaks, metric))]
    if not trials or len(rounds) < len(trials):  # the full result says why
        return summarise(case, device, trials, plan, peaks)
    rates = [result.metrics[RATE.name] for result in rounds]
    members = [measurement.member for measurement in trials[-1].measurements]
    return CaseResult(
        case.id,
        case.workload,
        case.weight,
        Status.OK,
        None,
        case.axes,
        f"{case.definition.unit}/s",
        case.tags,
        rate=stats.median(rates),
        rates=rates,
        hosts=[member.host for member in members],
        devices=[member.device for member in members],
        rounds=rounds,
        verified=True,
        inference=case.definition.is_inference,
        metrics=registry.summarise(case, plan, [result.metrics for result in rounds]),
    )


def make_overview(run: Run, metric: Metric = RATE) -> Report:
    """Return a report that serves only for the run's `headline` and its `readings` of this metric.

    Those equal the full report's. Other fields may be empty. For the rate, the run may be skimmed.
    """
    manifest, plan, setup = run.manifest, run.manifest.plan, run.manifest.setup
    if not (setup and is_only_of_rates(manifest)):
        return make_report(run)
    complete, run, peaks = is_complete(run), with_edits_invalid(run), Peaks(run, setup)
    cases = {case.id: case for case in setup.cases}
    results = {
        name: _result(case, setup.device, run.trials[name], plan, peaks, metric)
        for name, case in cases.items()
    }
    scores = [score_entry(scoring, manifest.suite, cases, results) for scoring in setup.scorings]
    score = scores[0].score if scores else None
    return Report(
        FORMAT,
        complete,
        run.path,
        manifest.created,
        manifest.trainmark,
        SuiteName(manifest.suite.name, manifest.suite.version),
        device=setup.device or None,
        device_model=setup.device_model,
        rounds=setup.timing.rounds,
        score=score,
        scores=scores,
        cases=list(results.values()),
        comparisons=[] if score else compare_cases(setup.cases, results),
        lost_records=run.unrepaired_records,
        names_workloads=plan.names_workloads,
    )
