"""Compares the cases of one run that differ on one axis, round by round."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmark.analysis import stats
from trainmark.analysis.compare import files
from trainmark.analysis.external import shared_rates
from trainmark.analysis.finding import Finding
from trainmark.analysis.metrics.layouts import other_differences
from trainmark.analysis.metrics.registry import RATE, Direction, Metric, named_metric
from trainmark.analysis.parity import Parity, verdict_for
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import UNPAIRED_MARGIN, Estimate, verdict
from trainmark.plan.axes import PARAM_PREFIX
from trainmark.plan.cases import Case, Value
from trainmark.plan.order import blocks
from trainmark.system.differences import Difference
from trainmark.worker.status import Origin

MARGIN = 0.02
MAX_ROUNDS_TO_SUGGEST = 1000


@dataclass(frozen=True)
class MetricComparison:
    """The other case's value of one metric over the baseline's."""

    ratio: Estimate
    verdict: str
    better: Direction


@dataclass(frozen=True)
class Comparison:
    """The comparison of two cases of a run that differ on one axis."""

    workload: str
    axis: str
    baseline: Value
    other: Value
    baseline_case: str
    other_case: str
    ratio: Estimate
    verdict: str
    paired: bool
    pairs: int
    rounds_to_settle: int | None  # None if it is settled, or if no sensible number would do
    parity: str | None = None  # along `framework`: "passed" if both compute what PyTorch does
    verified: bool = True
    metrics: dict[str, MetricComparison] = field(default_factory=dict)  # those that both cases have
    may_be_chance: bool = False  # its clear verdict is too weak for a run with so many comparisons
    interleaved_pairs: int = 0  # the paired rounds in which the two cases took turns
    whole_window_reasons: list[str] = field(default_factory=list)  # why they did not in the others
    also_differs: list[Difference] = field(default_factory=list)  # in their layouts, or between two files


@dataclass(frozen=True)
class Ratio:
    """The ratio of two cases' values, and the number of paired rounds behind it."""

    estimate: Estimate
    pairs: int  # 0 if the cases ran in different jobs, or were imported
    is_beyond_chance: bool  # it differs from 1, even as one of the `claims` ratios that were asked for


def rounds_to_settle(ratio: Estimate, rounds: int, margin: float) -> int | None:
    """Estimate how many rounds would settle an unclear verdict.

    This assumes that the median does not move, and that the interval narrows with the square root of the
    rounds. Return None if the verdict is clear, or if too many rounds would be needed.
    """
    if verdict(ratio, margin) != "unclear":
        return None
    if ratio.low is None or ratio.high is None:
        return stats.MIN_ROUNDS
    gap = abs(abs(ratio.value - 1) - margin)
    reach = (ratio.high - ratio.low) / 2
    if reach * math.sqrt(rounds) > gap * math.sqrt(MAX_ROUNDS_TO_SUGGEST):
        return None
    return max(rounds + 2, math.ceil(rounds * (reach / gap) ** 2))


def paired_ratios(baseline: CaseResult, other: CaseResult, *, metric: Metric = RATE) -> list[float]:
    """Return the ratio in each round, except where an interruption came between the two trials."""
    before = {(result.round, result.leg): result.metrics.get(metric.name) for result in baseline.rounds}
    return [
        value / baseline_value
        for result in other.rounds
        if (value := result.metrics.get(metric.name))
        and (baseline_value := before.get((result.round, result.leg)))
    ]


def timing_method(baseline: CaseResult, other: CaseResult) -> dict[str, Any]:
    """Return the fields of a `Comparison` that say how two cases' paired rounds were timed."""
    before = {(result.round, result.leg): result for result in baseline.rounds}
    paired = [(first, second) for second in other.rounds if (first := before.get((second.round, second.leg)))]
    reasons = (result.whole_window_reason for pair in paired for result in pair)
    return {
        "interleaved_pairs": sum(first.interleaved and second.interleaved for first, second in paired),
        "whole_window_reasons": list(dict.fromkeys(filter(None, reasons))),
    }


def _unpaired(before: Sequence[float], after: Sequence[float], claims: int) -> Ratio:
    return Ratio(stats.unpaired_ratio(before, after), 0, stats.differ(before, after, claims))


def ratio_of(baseline: CaseResult, other: CaseResult, metric: Metric = RATE, claims: int = 1) -> Ratio | None:
    """Return the other case's value over the baseline's, if both have one above zero in every round."""
    if baseline.inference != other.inference:
        return None
    before, after = baseline.values_of(metric), other.values_of(metric)
    if not (before and after) or min(before + after) <= 0 or baseline.axes.size != other.axes.size:
        return None
    if metric is not RATE and baseline.metrics[metric.name].unit != other.metrics[metric.name].unit:
        return None
    if other.origin == Origin.IMPORTED and metric is not RATE:
        return _unpaired(before, after, claims)
    if other.origin == Origin.IMPORTED:
        shared = (
            shared_rates(baseline.observations, other.observations) if baseline.unit == other.unit else None
        )
        return _unpaired(shared.baseline, shared.other, claims) if shared else None
    if baseline.job != other.job:
        return _unpaired(before, after, claims)
    ratios = paired_ratios(baseline, other, metric=metric)
    logs = [math.log(ratio) for ratio in ratios]
    is_beyond_chance = stats.is_above(logs, 0.0, claims) or stats.is_below(logs, 0.0, claims)
    return Ratio(stats.median(ratios), len(ratios), is_beyond_chance) if ratios else None


def _compare_metrics(baseline: CaseResult, other: CaseResult, margin: float) -> dict[str, MetricComparison]:
    is_one_on_cpu = ("cpu" in baseline.devices) != ("cpu" in other.devices)
    metrics = {name: named_metric(name, estimate.better) for name, estimate in other.metrics.items()}
    return {
        name: MetricComparison(ratio.estimate, metric.verdict(ratio.estimate, margin), metric.better)
        for name, metric in metrics.items()
        if not (metric.differs_on_cpu and is_one_on_cpu) and (ratio := ratio_of(baseline, other, metric))
    }


def pairs(cases: Sequence[Case]) -> Iterator[tuple[str, Case, Case]]:
    """Yield (axis, baseline, other) for the cases that differ from a baseline on that axis alone."""
    for block in blocks(cases):
        by_place = {(case.axes.host, frozenset(case.varied.items())): case for case in block}
        for axis, first in block[0].varied.items():
            for case in block:
                baseline = by_place.get((case.axes.host, frozenset({**case.varied, axis: first}.items())))
                if baseline and baseline is not case and axis in case.varied:
                    yield axis, baseline, case
    yield from ((files.WORKLOAD, baseline, case) for baseline, case in files.file_pairs(cases))


def _read_alike(axis: str, baseline: CaseResult, other: CaseResult) -> bool:
    """Return whether two spellings of a param, such as 0.1 and 0.10, reached the workload as one value."""
    if not axis.startswith(PARAM_PREFIX):
        return False
    name = axis.removeprefix(PARAM_PREFIX)
    first, second = (case.evidence.get("params", {}).get("read", {}) for case in (baseline, other))
    return name in first and name in second and first[name] == second[name]


def findings(cases: Sequence[Case], results: Mapping[str, CaseResult]) -> Iterator[Finding]:
    """Yield why some cases are not compared, and what the comparisons of files assume."""
    yield from files.findings(cases)
    for axis, baseline, other in pairs([case for case in cases if case.axes.params]):
        if _read_alike(axis, results[baseline.id], results[other.id]):
            yield Finding(
                "same value",
                f"The workload read {baseline.varied[axis]} and {other.varied[axis]} as the same value of "
                f"{axis.removeprefix(PARAM_PREFIX)}, so these cases are not compared.",
                [baseline.id, other.id],
            )


def compare_cases(
    cases: Sequence[Case], results: Mapping[str, CaseResult], parities: Sequence[Parity] = ()
) -> list[Comparison]:
    """Compare each case with its baseline along each axis that varies, and each file with its baseline."""
    found, compared = [], list(pairs(cases))
    for axis, baseline, other in compared:
        before, after = results[baseline.id], results[other.id]
        if _read_alike(axis, before, after):
            continue
        if ratio := ratio_of(before, after, claims=len(compared)):
            are_files = axis == files.WORKLOAD
            margin = MARGIN if ratio.pairs else UNPAIRED_MARGIN
            rounds = ratio.pairs or min(len(before.rates), len(after.rates))
            found.append(
                Comparison(
                    workload=other.workload,
                    axis=axis,
                    baseline=baseline.workload if are_files else baseline.varied[axis],
                    other=other.workload if are_files else other.varied[axis],
                    baseline_case=baseline.id,
                    other_case=other.id,
                    ratio=ratio.estimate,
                    verdict=verdict(ratio.estimate, margin),
                    paired=bool(ratio.pairs),
                    pairs=ratio.pairs,
                    rounds_to_settle=rounds_to_settle(ratio.estimate, rounds, margin),
                    parity=verdict_for([baseline, other], parities)
                    if axis == "framework" and after.verified
                    else None,
                    verified=after.verified,
                    metrics=_compare_metrics(before, after, margin),
                    may_be_chance=stats.is_change(ratio.estimate, margin) and not ratio.is_beyond_chance,
                    also_differs=files.file_differences(before, after)
                    if are_files
                    else other_differences(axis, baseline, other),
                    **timing_method(before, after) if ratio.pairs else {},
                )
            )
    return found
