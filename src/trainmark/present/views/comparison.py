"""The output of `compare`: two runs side by side."""

from collections.abc import Mapping, Sequence

from trainmark.analysis.compare.across_runs import (
    CaseComparison,
    RunComparison,
    ScoreComparison,
    SharedScoreComparison,
)
from trainmark.analysis.finding import CANNOT_TELL
from trainmark.analysis.metrics.registry import RATE, named_metric
from trainmark.analysis.stats import MIN_ROUNDS, UNPAIRED_MARGIN, value_of
from trainmark.present.document import (
    Document,
    Table,
    count,
    marked,
    names,
    number,
    section,
    span,
    with_interval,
)
from trainmark.present.formats import View
from trainmark.present.sections.metrics import metric_sentence


def _remark(pair: CaseComparison) -> str:
    remarks = ["inference"] if pair.inference else []
    if not pair.verified:
        remarks.append("unverified")
    if pair.cut_short:
        remarks.append("cut short")
    if pair.may_be_chance:
        remarks.append("may be chance among so many cases")
    if pair.reason:
        remarks.append(pair.reason)
    if pair.steps:
        remarks.append("over steps {} to {}".format(*pair.steps))
    if curves := pair.curves:
        remarks.append(f"{curves.of} {number(curves.baseline)} against {number(curves.other)}")
    changed = (
        f"{change.what} {change.baseline or 'unstated'} against {change.other or 'unstated'}"
        for change in pair.differences
    )
    return "; ".join([*remarks, *changed])


def weights_sentence(
    depends: bool | None, leads: Mapping[str, Sequence[str]], workload: str = "workload"
) -> str:
    """Say whether the result depends on the weights. `leads` has the workloads that each rival wins."""
    if leads:
        rivals = "; ".join(f"{name} leads in {names(workloads)}" for name, workloads in leads.items())
        return f"The result depends on the weights: {rivals}."
    if depends is None:
        return f"{CANNOT_TELL} whether other weights would change the order."
    return (
        "No other weights would clearly change the order: "
        f"in no {workload} is the run with the highest score over {UNPAIRED_MARGIN:.0%} behind."
    )


def _tuning_label(score: ScoreComparison) -> str:
    if score.is_only_one_at_max:
        first, second = (
            tuning or "an unstated tuning" for tuning in (score.baseline_tuning, score.other_tuning)
        )
        return f" at {first} against {second}"
    return " at max" if score.are_both_at_max else ""


def _score_sentence(title: str, score: ScoreComparison) -> str:
    modified = " (modified, so perhaps of different work)" if score.modified else ""
    sentence = (
        f"{title}{_tuning_label(score)}{modified}: {number(score.baseline.value)} against "
        f"{number(score.other.value)}. "
        f"The second over the first is {with_interval(score.ratio)}: {score.verdict}."
    )
    if score.is_only_one_at_max:
        sentence += " Only one run is at max, so the ratio includes what the tuning does."
    return sentence


def _shared_score_lines(score: SharedScoreComparison, verified: bool) -> Document:
    title = f"Partial score of the {count(len(score.workloads), 'shared workload')}"
    left_out = f" and leaves out {names(score.left_out)}" if score.left_out else ""
    return [
        _score_sentence(marked(title, verified), score),
        f"It covers {score.weight_share:.1%} of the suite's weight{left_out}. "
        "It is not comparable with a whole score, or with one of other workloads.",
        weights_sentence(score.depends_on_weights, score.rivals_lead_in, "shared workload"),
    ]


def _few_rounds_sentence(runs: RunComparison) -> str | None:
    """Say which run has too few rounds, if that leaves a ratio without an interval."""
    compared = [pair for pair in runs.comparisons if pair.ratio]
    if not (short := [pair for pair in compared if pair.ratio and pair.ratio.low is None]):
        return None
    is_first = any(pair.baseline_value and pair.baseline_value.low is None for pair in short)
    is_second = any(pair.other_value and pair.other_value.low is None for pair in short)
    which = "both runs have" if is_first and is_second else f"the {'first' if is_first else 'second'} run has"
    cases = [pair.baseline_case or "" for pair in short]
    scope = "The verdict is unclear" + ("" if len(short) == len(compared) else f" for {names(cases)}")
    logs = "" if runs.verified else " An imported log counts as one round."
    return (
        f"{scope} because {which} fewer than {MIN_ROUNDS} rounds, which give no 95% interval, however large "
        f"the difference is. Compare runs of {MIN_ROUNDS} rounds or more.{logs}"
    )


def _document(runs: RunComparison) -> Document:
    lines: Document = [f"First: {runs.baseline}", f"Second: {runs.other}"]
    if few_rounds := _few_rounds_sentence(runs):
        lines.append(few_rounds)
    if not runs.verified:
        lines.append("Rates marked unverified are imported or an external command's, and have no evidence.")
    if runs.metric != RATE.name:
        lines.append(metric_sentence(named_metric(runs.metric, runs.better)))
    elif score := runs.score:
        lines.append(_score_sentence(marked("Score", runs.verified), score))
        lines.append(weights_sentence(score.depends_on_weights, score.rivals_lead_in))
    elif runs.shared_score:
        lines += _shared_score_lines(runs.shared_score, runs.verified)
    else:
        lines.append("Scores are not compared, since at least one run has no whole score.")
    if not runs.complete:
        lines.append("A run is not complete. Its results use the rounds finished so far.")
    has_interval = any(pair.ratio and pair.ratio.low is not None for pair in runs.comparisons)
    rows = [
        [
            pair.baseline_case or pair.other_case,
            number(value_of(pair.baseline_value)),
            number(value_of(pair.other_value)),
            pair.unit,
            number(value_of(pair.ratio)),
            span(pair.ratio.low, pair.ratio.high) if pair.ratio else "-",
            pair.verdict or "-",
            _remark(pair),
        ]
        for pair in runs.comparisons
    ]
    changed = [[change.what, change.baseline or "-", change.other or "-"] for change in runs.differences]
    return [
        *lines,
        *section(
            "Cases",
            Table(["case", ">first", ">second", "unit", ">ratio", "95% interval", "verdict", ""], rows),
        ),
        *section("What differs", Table(["", "first", "second"], changed)),
        *([runs.caveat] if has_interval or not few_rounds else []),
    ]


def _shared_score_cells(score: SharedScoreComparison | None, workload: str) -> list[object]:
    """Return the shared score's CSV cells: the same for every shared workload, and empty for the others."""
    if not (score and workload in score.workloads):
        return [None] * 4
    return [*vars(score.ratio).values(), score.verdict]


def _sheet(runs: RunComparison) -> Table:
    header = ["workload", "baseline_case", "other_case", "unit"]
    header += [f"baseline_{runs.metric}", f"other_{runs.metric}"]
    rows = [
        [
            pair.workload,
            pair.baseline_case,
            pair.other_case,
            pair.unit,
            value_of(pair.baseline_value),
            value_of(pair.other_value),
            *(vars(pair.ratio).values() if pair.ratio else [None] * 3),
            pair.verdict,
            _remark(pair),
            *_shared_score_cells(runs.shared_score, pair.workload),
        ]
        for pair in runs.comparisons
    ]
    shared = [f"shared_score_{name}" for name in ("ratio", "low", "high", "verdict")]
    return Table([*header, "ratio", "low", "high", "verdict", "remark", *shared], rows)


COMPARISON = View(_document, _sheet)
