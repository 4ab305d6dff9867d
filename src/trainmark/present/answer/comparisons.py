"""Says which of two cases is faster, by how much, and how surely."""

import collections
from collections.abc import Sequence

from trainmark.analysis.compare.files import WORKLOAD
from trainmark.analysis.compare.paired import MARGIN, Comparison
from trainmark.analysis.report import Report
from trainmark.analysis.stats import MIN_ROUNDS, UNPAIRED_MARGIN, Estimate
from trainmark.present.document import count, shown_verdict
from trainmark.present.names import case_names, describe_value, places

_VERDICTS = ("faster", "perhaps faster", "slower", "perhaps slower", "same", "unclear")


def times(ratio: float) -> str:
    """Format a ratio, with enough digits to show a difference of a percent."""
    return f"{ratio:.3g}" if ratio < 0.1 else f"{ratio:,.2f}"


def _inverse(ratio: Estimate) -> Estimate:
    return Estimate(1 / ratio.value, ratio.high and 1 / ratio.high, ratio.low and 1 / ratio.low)


def _claim(comparison: Comparison) -> str:
    """State the ratio with the side that ran faster first, so that it is never below 1."""
    ratio = comparison.ratio
    ahead, behind = (
        describe_value(comparison.axis, value) for value in (comparison.other, comparison.baseline)
    )
    if ratio.value < 1:
        ahead, behind, ratio = behind, ahead, _inverse(ratio)
    size = f"{times(ratio.value)} times as fast"
    if ratio.low is None or ratio.high is None:
        return (
            f"{ahead} ran {size} as {behind}, which may be chance: "
            f"an interval needs at least {MIN_ROUNDS} {'paired ' * comparison.paired}rounds."
        )
    interval = f"(95% interval {times(ratio.low)} to {times(ratio.high)})"
    margin = MARGIN if comparison.paired else UNPAIRED_MARGIN
    if comparison.verdict == "same":
        return (
            f"{ahead} and {behind} are equally fast, to within {margin:.0%}. "
            f"The ratio is {times(ratio.value)} {interval}."
        )
    if comparison.may_be_chance:
        return f"{ahead} ran {size} as {behind} {interval}, which may be chance among so many comparisons."
    if comparison.verdict != "unclear":
        return f"{ahead} {'are' if ahead.endswith(' ranks') else 'is'} {size} as {behind} {interval}."
    doubt = (
        "so it is unclear which is faster"
        if ratio.low <= 1
        else f"which may be less than {margin:.0%} faster"
    )
    remedy = (
        f"About {comparison.rounds_to_settle:,} rounds should settle it."
        if comparison.rounds_to_settle
        else "These rounds cannot say how many more would settle it."
    )
    return f"{ahead} ran {size} as {behind} {interval}, {doubt}. {remedy}"


def _caveats(comparison: Comparison) -> list[str]:
    caveats = []
    if comparison.parity not in (None, "passed"):
        caveats.append(f"they were not shown to compute the same (parity {comparison.parity})")
    if differences := [
        f"{change.what.replace('_', ' ')} ({comparison.other} has {change.other}, not {change.baseline})"
        if comparison.axis == WORKLOAD
        else change.what.replace("_", " ")
        for change in comparison.also_differs
    ]:
        caveats.append(f"they also differ in {' and '.join(differences)}")
    return caveats


def _with_caveats(claim: str, caveats: Sequence[str]) -> str:
    """Put the caveats into the first sentence, which a headline shows alone."""
    first, _, rest = claim.removesuffix(".").partition(". ")
    return "; ".join([first, *caveats]) + "." + f" {rest}." * bool(rest)


def sentences(report: Report, comparisons: Sequence[Comparison]) -> list[str]:
    """Return a sentence for each of these comparisons of a run, with its caveats."""
    axes = {comparison.axis for comparison in comparisons}
    subjects = {
        axis: places(report.cases) if axis == WORKLOAD else case_names(report.cases, (axis,)) for axis in axes
    }
    lines = []
    for comparison in comparisons:
        marks = [subjects[comparison.axis][comparison.other_case], "unverified" * (not comparison.verified)]
        subject = ", ".join(filter(None, marks))
        lines.append(f"{subject}: " * bool(subject) + _with_caveats(_claim(comparison), _caveats(comparison)))
    return lines


def tallies(comparisons: Sequence[Comparison]) -> list[str]:
    """Return a sentence for each pair of values, which counts the verdicts of its comparisons."""
    grouped: dict[tuple[str, str], list[Comparison]] = collections.defaultdict(list)
    for comparison in comparisons:
        axis = comparison.axis
        sides = describe_value(axis, comparison.other), describe_value(axis, comparison.baseline)
        grouped[sides].append(comparison)
    lines = []
    for (other, baseline), group in grouped.items():
        verdicts = collections.Counter(shown_verdict(each.verdict, each.may_be_chance) for each in group)
        counted = ", ".join(
            f"{verdicts[verdict]:,} {verdict.replace('same', 'the same')}"
            for verdict in _VERDICTS
            if verdicts[verdict]
        )
        ratios = sorted(each.ratio.value for each in group)
        spread = " to ".join(dict.fromkeys(times(ratios[end]) for end in (0, -1)))
        caveats = dict.fromkeys(f"; in some {caveat}" for each in group for caveat in _caveats(each))
        lines.append(
            f"{other} against {baseline}{', unverified' * (not all(each.verified for each in group))}: "
            f"{spread} times the rate in {count(len(group), 'comparison')} ({counted}){''.join(caveats)}."
        )
    return lines
