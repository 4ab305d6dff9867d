"""How a workload's rate grows with its ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from trainmark.analysis.compare.paired import ratio_of
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import Estimate
from trainmark.plan.cases import Case, Value
from trainmark.store.artifacts.observations import NCCL_TESTS
from trainmark.worker.status import Origin

MIN_GAIN = 0.5  # each added rank must bring this share of the earlier throughput per rank


@dataclass(frozen=True)
class ScalingPoint:
    """The throughput, speedup and scaling efficiency at one rank count."""

    case: str
    ranks: int
    hosts: int
    rate: Estimate
    rate_per_rank: Estimate
    speedup: Estimate | None  # over the fewest ranks
    efficiency: Estimate | None
    paired: bool


@dataclass(frozen=True)
class Scaling:
    """A workload's weak or strong scaling over several rank counts."""

    workload: str
    axes: dict[str, Value]  # the other axes that vary
    mode: str  # "weak" or "strong"
    unit: str
    points: list[ScalingPoint]
    pays_up_to: int | None  # None if throughput still scales at the largest rank count, or if that is unclear
    verified: bool = True
    unclear_beyond: int | None = None  # the count from which the rounds cannot tell whether more ranks pay


def scaling_limit(
    counts: Sequence[int], speedup: Callable[[int, int], Estimate | None]
) -> tuple[int | None, int | None]:
    """Return the rank count up to which more ranks pay, and the count beyond which that is unclear.

    The ascending counts are judged in turn. Ranks pay beyond a count if the whole interval of the speed-up
    to some larger count has enough gain, and stop paying if no interval reaches it. At most one result is not
    None.
    """
    for index, count in enumerate(counts[:-1]):
        steps = [(speedup(count, more), 1 + MIN_GAIN * (more / count - 1)) for more in counts[index + 1 :]]
        if all(ratio and ratio.high is not None and ratio.high < enough for ratio, enough in steps):
            return count, None
        if not any(ratio and ratio.low is not None and ratio.low >= enough for ratio, enough in steps):
            return None, count
    return None, None


def _scaling_limit_of(members: Sequence[CaseResult]) -> tuple[int | None, int | None]:
    by_ranks = {result.axes.ranks: result for result in members}

    def speedup(fewer: int, more: int) -> Estimate | None:
        return ratio.estimate if (ratio := ratio_of(by_ranks[fewer], by_ranks[more])) else None

    return scaling_limit(sorted(by_ranks), speedup)


def _point(baseline: CaseResult, result: CaseResult, rate: Estimate) -> ScalingPoint:
    ranks = result.axes.ranks
    ratio = ratio_of(baseline, result)
    speedup = Estimate(1.0) if result is baseline else ratio.estimate if ratio else None
    efficiency = speedup.times(baseline.axes.ranks / ranks) if speedup else None
    paired = result.job == baseline.job and result.origin != Origin.IMPORTED
    return ScalingPoint(
        result.id, ranks, len(set(result.hosts)), rate, rate.times(1 / ranks), speedup, efficiency, paired
    )


def _is_bus_bandwidth(case: Case) -> bool:
    """Return whether the rate is a collective's, which is no total and does not grow with the ranks."""
    program = case.definition.program
    return program.format == NCCL_TESTS if program else case.definition.joins_ranks


def find_scaling(cases: Sequence[Case], results: Mapping[str, CaseResult]) -> list[Scaling]:
    """Return a scaling series for each set of cases that differ only in their rank count."""
    series: dict[tuple[str, tuple[tuple[str, Value], ...]], list[CaseResult]] = {}
    for case in cases:
        if (
            "ranks" in case.varied
            and case.axes.ranks
            and not (case.axes.host or _is_bus_bandwidth(case))
            and results[case.id].rate
        ):
            others = tuple((axis, value) for axis, value in case.varied.items() if axis != "ranks")
            series.setdefault((case.workload, others), []).append(results[case.id])
    found = []
    for (workload, others), members in series.items():
        if len(members) > 1:
            members.sort(key=lambda result: result.axes.ranks)
            points = [_point(members[0], result, result.rate) for result in members if result.rate]
            global_batches = {member.axes.global_batch for member in members}  # a log states it either way
            mode = "strong" if len(global_batches) == 1 and all(global_batches) else "weak"
            limit, unclear = _scaling_limit_of(members)
            verified = all(result.verified for result in members)
            unit = members[0].unit
            found.append(Scaling(workload, dict(others), mode, unit, points, limit, verified, unclear))
    return found
