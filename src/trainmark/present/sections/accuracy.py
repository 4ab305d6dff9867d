"""The sections of a run report on accuracy and loss."""

import statistics
from collections.abc import Sequence

from trainmark.analysis.metrics.accuracy import Accuracy
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import Estimate
from trainmark.present.document import Document, Items, Table, count, number, span
from trainmark.present.html import charts
from trainmark.present.sections.section import Section

_MAX_COLUMNS = 8


def _percent(estimate: Estimate) -> list[str]:
    interval = "-" if estimate.low is None else f"{estimate.low:.2%} to {estimate.high:.2%}"
    return [f"{estimate.value:.2%}", interval]


def _to_target(accuracy: Accuracy) -> list[str]:
    seconds, steps = accuracy.seconds_to_target, accuracy.steps_to_target
    if not (seconds and steps):
        return ["not reached", "-", "-"] if accuracy.target else []
    return [number(seconds.value), span(seconds.low, seconds.high), f"{steps.value:,.0f}"]


def _best_miss(accuracy: Accuracy) -> float:
    return max(
        point.accuracy
        for trained in accuracy.seeds
        if trained.seed in accuracy.missed_by
        for point in trained.curve
    )


def misses(report: Report) -> list[str]:
    """Return a sentence for each case that missed the target accuracy."""
    return [
        f"{case.id} did not reach {accuracy.target:.4g} "
        f"with {len(accuracy.missed_by)} of {count(len(accuracy.seeds), 'seed')}; "
        f"their best was {_best_miss(accuracy):.4f}. "
        "It has no time to accuracy. Use more --epochs, or a lower target."
        for case in report.cases
        if (accuracy := case.accuracy) and accuracy.missed_by
    ]


def _curves(cases: dict[str, Accuracy]) -> Table:
    """Show the median accuracy over the seeds, for as long as all of them trained."""
    medians = {
        name: {
            round(points[0].epochs * 4) / 4: statistics.median(point.accuracy for point in points)
            for points in zip(*(seed.curve for seed in accuracy.seeds), strict=False)
        }
        for name, accuracy in cases.items()
    }
    epochs = sorted({epoch for curve in medians.values() for epoch in curve})
    shown = epochs[::-1][:: -(-len(epochs) // _MAX_COLUMNS)][::-1]
    rows = [
        [name, *(f"{curve[epoch]:.1%}" if epoch in curve else "-" for epoch in shown)]
        for name, curve in medians.items()
    ]
    return Table(["after epoch", *(f">{epoch:g}" for epoch in shown)], rows)


def _accuracy(report: Report) -> Document:
    cases = {case.id: case.accuracy for case in report.cases if case.accuracy}
    if not cases:
        return []
    first = next(iter(cases.values()))
    header = ["case", ">epochs", ">at the stop" if first.stops_at_target else ">final", "95% interval"]
    header += [f">seconds to {first.target:.4g}", "95% interval", ">steps"] if first.target else []
    rows = [
        [name, f"{accuracy.epochs.value:.2f}", *_percent(accuracy.final), *_to_target(accuracy)]
        for name, accuracy in cases.items()
    ]
    return [Table(header, rows), _curves(cases), Items(misses(report))]


def _losses(cases: Sequence[CaseResult], compares_strategies: bool) -> Table:
    rows = [
        [
            case.id,
            loss.part,
            loss.updates or "-",
            number(loss.loss.value),
            span(loss.loss.low, loss.loss.high),
            number(loss.perplexity.value) if loss.perplexity else "",
        ]
        for case in cases
        for loss in case.losses
        if loss.perplexity or (loss.updates and compares_strategies)
    ]
    last = ">perplexity" if any(row[-1] for row in rows) else ""
    return Table(["case", "part", ">updates", ">loss", "95% interval", last], rows)


def _loss_title(report: Report) -> str:
    if any(case.is_unverified and case.losses for case in report.cases):
        return "Loss at the end"
    if any(loss.updates for case in report.cases for loss in case.losses):
        return "Loss at equal steps"
    return "Loss at the end; --steps makes cases comparable"


def _final_losses(report: Report) -> Document:
    return [_losses(report.cases, len({case.axes.strategy for case in report.cases}) > 1)]


SECTIONS = (
    Section(
        "Accuracy on held-out images, over the seeds",
        _accuracy,
        in_brief=True,
        chart=lambda report: charts.accuracies(report.cases),
        caption="Each curve is the median over the seeds, and its whiskers reach the worst and the best.",
    ),
    Section(_loss_title, _final_losses),
    Section(
        "Loss curves",
        chart=lambda report: charts.losses(report.cases),
        caption="Each curve is from the case's last trial, and includes the warm-up.",
    ),
)
