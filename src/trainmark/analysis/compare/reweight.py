"""Scores a finished run with other weights, and says whether a winner depends on them."""

import collections
import dataclasses
from collections.abc import Collection, Mapping

from trainmark.analysis import stats
from trainmark.analysis.report import Report
from trainmark.analysis.score import geometric_mean
from trainmark.analysis.stats import UNPAIRED_MARGIN
from trainmark.plan.cases import Case
from trainmark.plan.files.suite import Entry, Suite
from trainmark.plan.scorings import scorings
from trainmark.store.records import LazyTrials, Run
from trainmark.worker.params import split_params

replace = dataclasses.replace


def climbs(case: Case, run: Run) -> bool:
    """Return whether a case belongs to a scaling series whose rank counts the plan left to the hardware."""
    return case.definition.scales and not run.manifest.plan.ranks


def _runs_own_batches(case: Case, run: Run) -> bool:
    """Return whether a case is one of the several batches that its workload runs unasked."""
    return bool(case.definition.smaller_batches) and not run.manifest.plan.batch


def reweigh(run: Run, suite: Suite, rank_counts: Collection[int] | None = None) -> Run:
    """Return the run with this suite's weights, keeping its scaling cases only at these rank counts."""
    setup = run.manifest.setup
    if setup is None:
        return run
    kept = [
        case
        for case in setup.cases
        if not (rank_counts and climbs(case, run)) or case.axes.ranks in rank_counts
    ]
    counts_by_workload = collections.defaultdict(set)
    for case in kept:
        counts_by_workload[case.workload, case.axes.host].add(
            (
                case.axes.ranks if climbs(case, run) else 0,
                case.axes.batch if _runs_own_batches(case, run) else 0,
            )
        )
    cases = []
    for case in kept:
        entry = suite.workloads.get(case.workload, Entry(weight=0))
        counts = counts_by_workload[case.workload, case.axes.host]
        batch = max(own_batch for _, own_batch in counts) or case.axes.batch
        departs = ["batch"] if entry.batch.get(setup.size, batch) != batch else []
        if entry.precision not in (None, case.axes.precision):
            departs.append("precision")
        if not {(name, value) for name, [value] in entry.param.items()} <= {
            *split_params(case.axes.params).items()
        }:
            departs.append("params")
        weight = entry.weight / len(counts)
        cases.append(replace(case, weight=weight, tags=entry.tags, modified=[*case.modified, *departs]))
    setup = replace(setup, cases=cases, scorings=scorings(run.manifest.plan, cases))
    outlines = run.outlines
    trials = LazyTrials({case.id: outlines[case.id] for case in cases}, run.trials.__getitem__)
    manifest = replace(run.manifest, suite=suite, setup=setup)
    return replace(run, manifest=manifest, trials=trials, summaries=None)


def _by_workload(report: Report) -> dict[str, list[float]]:
    """Return each weighted workload's rate for a rank in each round, as it enters the score."""
    rates = collections.defaultdict(list)
    for case in report.cases:
        if case.weight and case.rate:
            rates[case.workload].append([(case.weight, rate / (case.axes.ranks or 1)) for rate in case.rates])
    return {
        name: [geometric_mean(weighted_rates) for weighted_rates in zip(*by_case, strict=False)]
        for name, by_case in rates.items()
    }


def weight_dependence(winner: str, reports: Mapping[str, Report]) -> tuple[bool | None, dict[str, list[str]]]:
    """Return whether other weights could put a rival ahead, and the workloads in which each clearly leads.

    They could not if no workload's interval lets a rival lead by more than the margin. If neither that nor a
    lead is shown, the answer is None.
    """
    best = _by_workload(reports[winner])
    rivals = [
        (name, workload, rates)
        for name, report in reports.items()
        for workload, rates in _by_workload(report).items()
        if name != winner and workload in best
    ]
    leads: dict[str, list[str]] = {}
    could_lead = False
    for name, workload, rates in rivals:
        ratio = stats.unpaired_ratio(best[workload], rates)
        could_lead |= ratio.high is None or ratio.high > 1 + UNPAIRED_MARGIN
        if stats.verdict(ratio, UNPAIRED_MARGIN) == "faster" and stats.differ(
            best[workload], rates, len(rivals)
        ):
            leads.setdefault(name, []).append(workload)
    return (True if leads else None if could_lead else False), leads
