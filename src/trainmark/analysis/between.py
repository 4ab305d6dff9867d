"""Compares two separate runs. Their rounds are not paired, and a machine's drift is not in the interval."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainmark.analysis import intervals
from trainmark.analysis.intervals import UNPAIRED_MARGIN, Estimate, verdict
from trainmark.analysis.report import Report, make_report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.weights import leads_against
from trainmark.errors import UserError
from trainmark.plan.cases import Axes
from trainmark.store.records import FORMAT, Run, Setup
from trainmark.system import differences
from trainmark.system.differences import Difference

_WORK = (
    "batch",
    "precision",
    "data",
    "data content",
    "workload file",
    "loader",
    "cold",
    "strategy",
    "link_rate",
    "framework",
    "cudnn",
    "tuning",
)
CAVEAT = (
    "These are separate runs, so the drift of a machine between them is not in the intervals. "
    f"A verdict therefore needs a difference of {UNPAIRED_MARGIN:.0%}."
)


@dataclass(frozen=True)
class CaseComparison:
    workload: str
    unit: str
    baseline_case: str | None
    other_case: str | None
    baseline_rate: Estimate | None
    other_rate: Estimate | None
    ratio: Estimate | None
    verdict: str | None
    reason: str | None  # why there is no ratio
    differences: list[Difference]


@dataclass(frozen=True)
class ScoreComparison:
    baseline: Estimate
    other: Estimate
    ratio: Estimate
    verdict: str
    modified: bool
    depends_on_weights: bool
    rivals_lead_in: dict[str, list[str]]


@dataclass(frozen=True)
class RunComparison:
    format: int
    baseline: str
    other: str
    complete: bool
    paired: bool
    caveat: str
    score: ScoreComparison | None
    comparisons: list[CaseComparison]
    differences: list[Difference]


def _require_comparable(baseline: Run, other: Run) -> tuple[Setup, Setup]:
    first, second = baseline.manifest, other.manifest
    if not (first.setup and second.setup):
        raise UserError(f"{(other if first.setup else baseline).path} has no results yet. Resume it first.")
    if first.setup.size != second.setup.size:
        raise UserError(
            f"The runs are of different sizes, {first.setup.size} and {second.setup.size}, which are "
            "different models. Repeat one with the other's --size."
        )
    suites = [f"{one.suite.name} version {one.suite.version}" for one in (first, second)]
    if suites[0] != suites[1]:
        raise UserError(
            f"The runs are of different suites, {' and '.join(suites)}. Repeat one with the other's."
        )
    entries = [
        {
            name: (entry.weight, entry.batch, entry.precision, entry.accelerator_precision)
            for name, entry in one.suite.workloads.items()
        }
        for one in (first, second)
    ]
    if entries[0] != entries[1]:
        raise UserError(
            f"Both runs say {suites[0]}, but its workloads were edited between them. "
            "Repeat one with the other's suite file."
        )
    return first.setup, second.setup


def _as_asked(axes: Axes) -> Axes:
    return dataclasses.replace(axes, copies=1, batch=0 if axes.largest_batch else axes.batch)


def _match(
    baseline: Sequence[CaseResult], other: Sequence[CaseResult]
) -> Iterator[tuple[CaseResult | None, CaseResult | None]]:
    """By their axes, whatever the copies. A workload with just one case in each run is matched anyway."""
    for workload in dict.fromkeys(case.workload for case in (*baseline, *other)):
        left, right = (
            {_as_asked(case.axes): case for case in cases if case.workload == workload}
            for cases in (baseline, other)
        )
        if len(left) == len(right) == 1:
            yield left.popitem()[1], right.popitem()[1]
        for axes in {**left, **right}:
            yield left.get(axes), right.get(axes)


def _conditions(result: CaseResult, setup: Setup) -> dict[str, str | None]:
    case = next(case for case in setup.cases if case.id == result.id)
    source = setup.sources.get(case.source or "")
    return {
        **{axis: str(value) for axis, value in vars(result.axes).items()},
        "threads": str(result.threads),
        "data content": source.digest[:8] if source else None,
        "workload file": case.definition.digest and case.definition.digest[:8],
        "strategy file": case.strategy_digest and case.strategy_digest[:8],
    }


def _compare(
    before: CaseResult | None, after: CaseResult | None, setups: tuple[Setup, Setup]
) -> CaseComparison:
    reasons = [
        f"{case.status if case else 'absent'} in the {name} run"
        for name, case in (("first", before), ("second", after))
        if not (case and case.rate)
    ]
    ratio, changed = None, []
    if before and after and not reasons:
        ratio = intervals.unpaired_ratio(before.rates, after.rates)
        changed = differences.between(_conditions(before, setups[0]), _conditions(after, setups[1]))
    either = before or after
    assert either
    return CaseComparison(
        workload=either.workload,
        unit=either.unit,
        baseline_case=before.id if before else None,
        other_case=after.id if after else None,
        baseline_rate=before.rate if before else None,
        other_rate=after.rate if after else None,
        ratio=ratio,
        verdict=verdict(ratio, UNPAIRED_MARGIN) if ratio else None,
        reason=" and ".join(reasons) or None,
        differences=changed,
    )


def _compare_scores(
    baseline: Report, other: Report, cases: Sequence[CaseComparison]
) -> ScoreComparison | None:
    if not (baseline.score and other.score):
        return None
    before, after = baseline.score.rounds, other.score.rounds
    ratio = intervals.unpaired_ratio(before, after)
    other_work = any(one.what in _WORK for case in cases for one in case.differences)
    modified = baseline.score.modified or other.score.modified or other_work
    leads = leads_against("second" if ratio.value > 1 else "first", {"first": baseline, "second": other})
    estimates = intervals.median(before), intervals.median(after)
    return ScoreComparison(*estimates, ratio, verdict(ratio, UNPAIRED_MARGIN), modified, bool(leads), leads)


def compare_runs(baseline: Run, other: Run) -> RunComparison:
    setups = _require_comparable(baseline, other)
    for run in (baseline, other):
        if run.manifest.plan.each_host:
            raise UserError(
                f"{run.path} ran with --each-host, and its report compares its hosts. Compare other runs."
            )
    first, second = make_report(baseline), make_report(other)
    cases = [_compare(before, after, setups) for before, after in _match(first.cases, second.cases)]
    if not any(case.baseline_case and case.other_case for case in cases):
        raise UserError("The runs have no case in common. Compare runs of the same workloads and axes.")
    platforms = [{"device": one.device_model, **differences.features(one.platform)} for one in setups]
    return RunComparison(
        format=FORMAT,
        baseline=baseline.path,
        other=other.path,
        complete=first.complete and second.complete,
        paired=False,
        caveat=CAVEAT,
        score=_compare_scores(first, second, cases),
        comparisons=cases,
        differences=differences.between(*platforms),
    )
