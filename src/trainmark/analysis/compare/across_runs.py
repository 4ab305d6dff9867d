"""Compares two separate runs. Their rounds are not paired, and a machine's drift is not in the interval."""

import dataclasses
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trainmark.analysis import packages, stats
from trainmark.analysis.compare.matching import match_cases, require_comparable
from trainmark.analysis.compare.reweight import weight_dependence
from trainmark.analysis.external import SharedRates, shared_rates, value_at
from trainmark.analysis.metrics.registry import RATE, Direction, Metric
from trainmark.analysis.report import Report, make_report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.score import MAX_TUNING, Score, score_of
from trainmark.analysis.script_checks import precision_that_ran
from trainmark.analysis.stats import UNPAIRED_MARGIN, Estimate, verdict
from trainmark.errors import UserError
from trainmark.plan.axes import WORK_AXES
from trainmark.plan.digests import digest
from trainmark.plan.files.suite import Suite
from trainmark.store.artifacts.observations import UNNAMED_UNITS
from trainmark.store.records import FORMAT, Run, Setup
from trainmark.system import differences
from trainmark.system.differences import Difference
from trainmark.worker.status import Origin, Status

_FITTING = ("micro_batch", "recompute_every")
_WORK = (*WORK_AXES, "data content", "workload file", "local modules", "architecture", "setting")
_ALWAYS_SHOWN = ("size", "batch", "precision", "ranks")  # shown even where one side does not state them
CAVEAT = (
    "These are separate runs, so the drift of a machine between them is not in the intervals. "
    f"A verdict therefore needs a difference of {UNPAIRED_MARGIN:.0%}."
)


@dataclass(frozen=True)
class Curves:
    """The loss or the perplexity of two logs, at the last step that both reached."""

    of: str
    baseline: float
    other: float


@dataclass(frozen=True)
class CaseComparison:
    """The comparison of one case between two runs."""

    workload: str
    unit: str
    baseline_case: str | None
    other_case: str | None
    baseline_rate: Estimate | None  # these two are None if another metric is compared
    other_rate: Estimate | None
    ratio: Estimate | None
    verdict: str | None
    reason: str | None  # why there is no ratio
    differences: list[Difference]
    verified: bool = True  # false if a rate is imported or an external command's
    cut_short: bool = False
    steps: tuple[int, int] | None = None  # of two logs, the first and the last that both reached
    curves: Curves | None = None
    baseline_value: Estimate | None = None  # of the metric that is compared, in `unit`
    other_value: Estimate | None = None
    may_be_chance: bool = False  # its clear verdict is too weak for so many cases
    inference: bool = False  # every case that is present is inference


@dataclass(frozen=True)
class ScoreComparison:
    """The comparison of two runs' scores."""

    baseline: Estimate
    other: Estimate
    ratio: Estimate
    verdict: str
    modified: bool
    depends_on_weights: bool | None  # None if the rounds cannot tell
    rivals_lead_in: dict[str, list[str]]
    baseline_tuning: str | None
    other_tuning: str | None

    @property
    def are_both_at_max(self) -> bool:
        return self.baseline_tuning == self.other_tuning == MAX_TUNING

    @property
    def is_only_one_at_max(self) -> bool:
        return (self.baseline_tuning == MAX_TUNING) != (self.other_tuning == MAX_TUNING)


@dataclass(frozen=True)
class SharedScoreComparison(ScoreComparison):
    """A comparison of scores over only the workloads that are ok in both runs.

    Its values are therefore not those of a full score.
    """

    workloads: list[str]
    left_out: list[str]  # the suite's other weighted workloads
    weight_share: float  # of the suite's whole weight


@dataclass(frozen=True)
class RunComparison:
    """The comparison of two runs, case by case and by score."""

    format: int
    baseline: str
    other: str
    complete: bool
    paired: bool
    caveat: str
    score: ScoreComparison | None
    comparisons: list[CaseComparison]
    differences: list[Difference]
    verified: bool = True
    shared_score: SharedScoreComparison | None = None  # where `score` is None
    metric: str = RATE.name
    better: Direction = RATE.better


def _conditions(result: CaseResult, setup: Setup) -> dict[str, str | None]:
    case = next(case for case in setup.cases if case.id == result.id)
    source, applied = setup.sources.get(case.source or ""), result.evidence.get("applied", {})
    peak = result.efficiency.mfu_peak if result.efficiency else None
    parts = (result.evidence.get("strategy") or {}).values()
    return {
        **{axis: None if value is None else str(value) for axis, value in result.axes.stated().items()},
        **{name: str(applied[name]) if name in applied else None for name in _FITTING},
        # On an accelerator these depend on the card and on trainmark's release, and not only on the axes.
        "channels last": str(applied.get("channels_last")) if applied and setup.device != "cpu" else None,
        "half-precision gathers": "yes"
        if any(part.get("gathers_half_precision") for part in parts)
        else None,
        "peak for MFU": f"{peak.flops_per_second / 1e12:g} TFLOP/s" if peak else None,
        "precision that ran": precision_that_ran(result.evidence),
        "setting": result.observations[0].setting if result.observations else None,  # a command's too
        "unit": result.unit,
        "threads": str(result.threads) if result.threads else None,
        "data content": source.digest[:8] if source else None,
        "workload file": case.definition.digest and case.definition.digest[:8],
        "architecture": digest(vars(model))[:8] if (model := case.definition.architecture) else None,
        "strategy file": case.strategy_digest and case.strategy_digest[:8],
    }


def _why_unlike(before: CaseResult, after: CaseResult, units: Collection[str]) -> str | None:
    """Return why the cases count different things, or None. Unnamed items may be any of `units`."""
    first, second = (case.unit.removesuffix("/s") for case in (before, after))
    meanings = [named for named, other in ((first, second), (second, first)) if other in UNNAMED_UNITS]
    if first == second or any(named in units for named in meanings):
        return None
    hint = f"; if they are the same, give --unit {max(meanings)}" if meanings else ""
    return f"the first is in {before.unit} and the second in {after.unit}{hint}"


def _values(
    before: CaseResult, after: CaseResult, metric: Metric, units: Collection[str]
) -> SharedRates | str:
    """Return both cases' values of the metric, or the reason they are not comparable."""
    if before.inference != after.inference:
        return f"only the {'first' if before.inference else 'second'} is inference, so they are not compared"
    if metric.counts_items and (reason := _why_unlike(before, after, units)):
        return reason
    if metric is RATE and before.origin == after.origin == Origin.IMPORTED:
        return shared_rates(before.observations, after.observations) or "the logs have no step in common"
    first_unit, second_unit = (case.metrics[metric.name].unit for case in (before, after))
    if metric is not RATE and first_unit != second_unit:
        return f"the first is in {first_unit} and the second in {second_unit}"
    if any(case.metrics[metric.name].better != metric.better for case in (before, after)):
        return f"a {metric.better} {metric.name} is not better in both"
    if metric.differs_on_cpu and ("cpu" in before.devices) != ("cpu" in after.devices):
        return f"only one ran on a CPU, where {metric.name} measures something else"
    values = SharedRates(before.values_of(metric), after.values_of(metric))
    if min(values.baseline + values.other) <= 0:
        return f"{metric.name} is not above zero in every round, so it has no ratio"
    return values


def _curves(before: CaseResult, after: CaseResult, step: int) -> Curves | None:
    values = [[value_at(observation, step) for observation in case.observations] for case in (before, after)]
    kinds = {observation.curve_of for case in (before, after) for observation in case.observations}
    if len(kinds) > 1 or any(None in side for side in values):
        return None
    return Curves(kinds.pop(), *(statistics.median(value or 0.0 for value in side) for side in values))


def _why_no_value(case: CaseResult | None, metric: Metric, which: str) -> str | None:
    if not (case and case.rate):
        return f"{case.status if case else 'absent'} in the {which} run"
    return None if metric.name in case.metrics else f"in the {which} run {case.why_lacking(metric)}"


def _estimate(case: CaseResult | None, metric: Metric) -> Estimate | None:
    return stats.median(values) if case and (values := case.values_of(metric)) else None


def _compare(
    before: CaseResult | None,
    after: CaseResult | None,
    setups: tuple[Setup, Setup],
    metric: Metric,
    cases: int,
    units: Collection[str],
) -> CaseComparison:
    reasons = [
        *filter(None, [_why_no_value(before, metric, "first"), _why_no_value(after, metric, "second")])
    ]
    present = [case for case in (before, after) if case]
    if len(reasons) == 2 and all(case and case.rate for case in (before, after)):
        causes = dict.fromkeys(case.why_lacking(metric) for case in present)
        reasons = [f"in both runs {cause}" for cause in causes] if len(causes) == 1 else reasons
    metric_units = (case.metrics[metric.name].unit for case in present if metric.name in case.metrics)
    found = CaseComparison(
        workload=present[0].workload,
        unit=present[0].unit if metric is RATE else next(metric_units, ""),
        baseline_case=before.id if before else None,
        other_case=after.id if after else None,
        baseline_rate=None,
        other_rate=None,
        ratio=None,
        verdict=None,
        reason=" and ".join(reasons) or None,
        differences=[],
        verified=not any(case.is_unverified for case in present),
        cut_short=any(case.cut_short for case in present),
        inference=all(case.inference for case in present),
        baseline_value=_estimate(before, metric),
        other_value=_estimate(after, metric),
    )
    if reasons or not (before and after):
        return found
    if isinstance(values := _values(before, after, metric, units), str):
        return dataclasses.replace(found, reason=values)
    ratio = stats.unpaired_ratio(values.baseline, values.other)
    changes = differences.between(_conditions(before, setups[0]), _conditions(after, setups[1]))
    modules = [case.evidence.get("local_modules") for case in (before, after)]
    changes += [Difference("local modules", *modules)] if all(modules) and len(set(modules)) > 1 else []
    return dataclasses.replace(
        found,
        baseline_value=stats.median(values.baseline),
        other_value=stats.median(values.other),
        ratio=ratio,
        verdict=metric.verdict(ratio, UNPAIRED_MARGIN),
        differences=[
            change
            for change in changes
            if found.verified or change.what in _ALWAYS_SHOWN or (change.baseline and change.other)
        ],
        may_be_chance=stats.is_change(ratio, UNPAIRED_MARGIN)
        and not stats.differ(values.baseline, values.other, cases),
        steps=values.steps,
        curves=values.steps and _curves(before, after, values.steps[1]),
    )


def _score_comparison(
    scores: tuple[Score, Score], reports: tuple[Report, Report], cases: Sequence[CaseComparison]
) -> ScoreComparison:
    before, after = scores
    ratio = stats.unpaired_ratio(before.rounds, after.rounds)
    # The batch of a large language model is a part of its layout, which each run chooses for itself.
    free_batches = {
        (case.workload, "batch") for case in reports[0].cases if case.layout and case.layout.parameters
    }
    other_work = any(
        difference.what in _WORK and (case.workload, difference.what) not in free_batches
        for case in cases
        for difference in case.differences
    )
    is_one_at_max = before.is_at_max != after.is_at_max
    winner = "second" if ratio.value > 1 else "first"
    depends, leads = weight_dependence(winner, {"first": reports[0], "second": reports[1]})
    return ScoreComparison(
        baseline=stats.median(before.rounds),
        other=stats.median(after.rounds),
        ratio=ratio,
        verdict=verdict(ratio, UNPAIRED_MARGIN),
        modified=bool(before.departures or after.departures) or is_one_at_max or other_work,
        depends_on_weights=depends,
        rivals_lead_in=leads,
        baseline_tuning=before.tuning,
        other_tuning=after.tuning,
    )


def _compare_scores(
    baseline: Report, other: Report, cases: Sequence[CaseComparison]
) -> ScoreComparison | None:
    weights = [{case.workload: case.weight for case in run.cases if case.weight} for run in (baseline, other)]
    is_imported = baseline.is_imported or other.is_imported
    if any(
        case.inference and case.workload in (weights[0] | weights[1]) for case in baseline.cases + other.cases
    ):
        return None  # only one of the scores has that workload
    if not (baseline.score and other.score) or (is_imported and weights[0] != weights[1]):
        return None
    if is_imported and not all(comparison.ratio for comparison in cases if comparison.workload in weights[0]):
        return None
    return _score_comparison((baseline.score, other.score), (baseline, other), cases)


def _scored_workloads(report: Report, setup: Setup) -> dict[str, list[CaseResult]]:
    """Return the cases of the run's first score, for each workload whose cases in it are all ok."""
    results = {case.id: case for case in report.cases}
    found: dict[str, list[CaseResult]] = {}
    for name in setup.scorings[0].cases if setup.scorings else ():
        found.setdefault(results[name].workload, []).append(results[name])
    return {
        name: workload_results
        for name, workload_results in found.items()
        if all(case.status == Status.OK for case in workload_results)
    }


def _shared_workloads(
    first: Mapping[str, Sequence[CaseResult]],
    second: Mapping[str, Sequence[CaseResult]],
    cases: Sequence[CaseComparison],
) -> list[str]:
    """Return the workloads that are scored in both runs with the same weight.

    A workload that another program measured must also have complete, comparable rates in both.
    """
    doubtful = {
        comparison.workload
        for comparison in cases
        if not comparison.verified and (comparison.cut_short or not comparison.ratio)
    }
    return [
        name
        for name in first
        if name in second
        and name not in doubtful
        and math.isclose(*(sum(case.weight for case in side[name]) for side in (first, second)))
    ]


def _compare_shared_scores(
    reports: tuple[Report, Report],
    setups: tuple[Setup, Setup],
    suites: tuple[Suite, Suite],
    cases: Sequence[CaseComparison],
) -> SharedScoreComparison | None:
    """Score both runs again, round by round, on only their shared workloads, and compare the scores."""
    first, second = map(_scored_workloads, reports, setups)
    shared = _shared_workloads(first, second, cases)
    members = [[case for name in shared for case in side[name]] for side in (first, second)]
    before, after = (
        score_of(results, {case.id: case for case in setup.cases})
        for results, setup in zip(members, setups, strict=True)
    )
    if not (before and after):
        return None
    comparison = _score_comparison(
        (before, after),
        (
            dataclasses.replace(reports[0], cases=members[0]),
            dataclasses.replace(reports[1], cases=members[1]),
        ),
        [case for case in cases if case.workload in shared],
    )
    weights = {
        name: entry.weight for suite in suites for name, entry in suite.workloads.items() if entry.weight
    }
    trained = {case.workload for report in reports for case in report.cases if not case.inference}
    unscored = {case.workload for report in reports for case in report.cases} - trained
    left_out = [name for name in weights if name not in shared and name not in unscored]
    shared_weight = sum(case.weight for case in members[0])
    share = shared_weight / (shared_weight + sum(weights[name] for name in left_out))
    return SharedScoreComparison(**vars(comparison), workloads=shared, left_out=left_out, weight_share=share)


def compare_runs(
    baseline: Run, other: Run, *, metric: Metric = RATE, units: Collection[str] = ()
) -> RunComparison:
    """Compare one metric case by case. Scores are made of rates, so only the rate compares them too.

    `units` are what the user says that a case's unnamed items or samples are.
    """
    setups = require_comparable(baseline, other)
    for run in (baseline, other):
        if run.manifest.plan.each_host:
            raise UserError(
                f"{run.path} ran with --each-host, and its report compares its hosts. Compare other runs."
            )
    first, second = make_report(baseline), make_report(other)
    matched = list(match_cases(first.cases, second.cases))
    cases = [_compare(*pair, setups, metric, len(matched), units) for pair in matched]
    if not (common := [case for case in cases if case.baseline_case and case.other_case]):
        kinds = [{case.inference for case in report.cases} for report in (first, second)]
        rule = " Inference is never compared with training." if kinds[0] != kinds[1] else ""
        raise UserError(
            f"The runs have no case in common.{rule} Compare runs of the same workloads and axes."
        )
    if metric is not RATE and not any(case.ratio for case in common):
        raise UserError(
            f"No case can be compared by {metric.name}. For {common[0].baseline_case}, {common[0].reason}. "
            "Choose another --metric, or runs that have this one."
        )
    platforms: list[dict[str, str | None]] = [{"device": setup.device_model} for setup in setups]
    if setups[0].platform and setups[1].platform:
        before = packages.imported(
            baseline, next(iter(setups[0].stacks)), {case.baseline_case for case in common}
        )
        after = packages.imported(other, next(iter(setups[1].stacks)), {case.other_case for case in common})
        platforms[0].update(differences.features(setups[0].platform, before, after))
        platforms[1].update(differences.features(setups[1].platform, after, before))
    score = shared_score = None
    if metric is RATE:
        cases = [
            dataclasses.replace(case, baseline_rate=case.baseline_value, other_rate=case.other_value)
            for case in cases
        ]
        suites = (baseline.manifest.suite, other.manifest.suite)
        score = _compare_scores(first, second, cases)
        shared_score = None if score else _compare_shared_scores((first, second), setups, suites, cases)
    return RunComparison(
        format=FORMAT,
        baseline=baseline.path,
        other=other.path,
        complete=first.complete and second.complete,
        paired=False,
        caveat=CAVEAT,
        score=score,
        comparisons=cases,
        differences=differences.between(*platforms),
        verified=all(case.verified for case in cases if metric is RATE or case.ratio),
        shared_score=shared_score,
        metric=metric.name,
        better=metric.better,
    )
