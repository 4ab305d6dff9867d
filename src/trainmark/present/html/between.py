"""The pages about several runs: a comparison of two, and a history."""

import collections
import os

from trainmark.analysis.compare.across_runs import RunComparison
from trainmark.analysis.metrics.registry import RATE, Metric, named_metric
from trainmark.analysis.regression.changepoints import MIN_EARLIER_RUNS
from trainmark.analysis.regression.history import History, Series
from trainmark.analysis.stats import UNPAIRED_MARGIN
from trainmark.present.document import Heading, Items, count, marked, shown_verdict, with_interval
from trainmark.present.html import figures
from trainmark.present.html.blocks import Chart, Page, Part, titled
from trainmark.present.html.charts import several
from trainmark.present.html.figures import FROM_ZERO, GREY, VERDICT_COLOURS, Line, Row
from trainmark.present.views import comparison, history

_MAX_SERIES, _MAX_SENTENCES = 60, 12
_SAID = {"same": "the same", "unclear": "not clearly different"}


def _split(document: list[Part]) -> tuple[list[Part], list[Part]]:
    """Return the parts before the first heading, and the rest."""
    first = next((n for n, part in enumerate(document) if isinstance(part, Heading)), len(document))
    return document[:first], document[first:]


def _standing(row: Row) -> str:
    has_interval = row.estimate.low is not None
    return f"is {_SAID.get(row.note, row.note)}" if has_interval else "has too few rounds for a verdict"


def comparison_page(runs: RunComparison) -> Page:
    """Build the page that compares two runs."""
    metric = named_metric(runs.metric, runs.better)
    colours = {
        **VERDICT_COLOURS,
        metric.improved: VERDICT_COLOURS[RATE.improved],
        metric.regressed: VERDICT_COLOURS[RATE.regressed],
    }
    in_metric = "" if metric is RATE else f" in {metric.name}"
    verdicts = collections.Counter(
        shown_verdict(pair.verdict or "not compared", pair.may_be_chance) for pair in runs.comparisons
    )
    answer = f"The second run's cases{in_metric}: " + ", ".join(f"{n} {name}" for name, n in verdicts.items())
    if score := runs.score or runs.shared_score:
        verdict = _SAID.get(score.verdict, score.verdict)
        scope, title = "", "score"
        if shared := runs.shared_score:
            scope, title = f" in the {count(len(shared.workloads), 'shared workload')}", "partial score"
        label = " at max" if score.are_both_at_max else ""
        answer = (
            f"The second run is {verdict}{scope}: "
            f"its {title}{label} is {with_interval(score.ratio)} times the first's"
        )
        if score.ratio.low is None:
            answer = (
                f"Too few rounds for a verdict: the second run's {title}{label}{scope} "
                f"is {with_interval(score.ratio)} times the first's"
            )
    doubts = [
        *(["the work may differ"] if score and score.modified else []),
        *(["only one run is at max"] if score and score.is_only_one_at_max else []),
        *([] if runs.verified else ["it is unverified"]),
        *([] if runs.complete else ["a run is not complete"]),
    ]
    answer += f", but {' and '.join(doubts)}" if doubts else ""
    cases = collections.Counter(pair.workload for pair in runs.comparisons)
    rows = [
        Row(
            pair.workload if cases[pair.workload] == 1 else str(pair.other_case).replace("-", " · ", 1),
            pair.ratio,
            shown_verdict(str(pair.verdict), pair.may_be_chance),
            GREY if pair.may_be_chance else colours.get(str(pair.verdict), GREY),
        )
        for pair in runs.comparisons
        if pair.ratio
    ]
    said = [
        f"{row.label} {_standing(row)}{in_metric}, at {with_interval(row.estimate, 'times')}."
        for row in sorted(rows, key=lambda row: row.estimate.value)
        if row.note in (metric.improved, metric.regressed) or len(rows) <= _MAX_SENTENCES
    ]
    (first, second, *sentences), tables = _split([*comparison.COMPARISON.document(runs)])
    parts = [
        *titled("Findings", [Items([*map(str, sentences), *said[: figures.MAX_ROWS]])]),
        *titled("Ratios", [figures.dots("The second run over the first", rows, margin=UNPAIRED_MARGIN)]),
        *tables,
    ]
    tone = (
        "bad"
        if verdicts[metric.regressed]
        else "warn"
        if doubts or verdicts.keys() - {"same", metric.improved}
        else "good"
    )
    title = f"{os.path.basename(runs.other)} against {os.path.basename(runs.baseline)}"
    return Page(title, answer, tone, f"{first}. {second}.", parts)


def _series(series: Series, metric: Metric) -> Chart:
    def marks(name: str, runs: set[str], symbol: str) -> Line:
        points = [(n, point.value or 0.0) for n, point in enumerate(series.points, 1) if point.run in runs]
        marker = {"symbol": symbol, "size": 11, "color": VERDICT_COLOURS["slower"], "line": {"width": 2}}
        return Line(
            name, points, {"mode": "markers", "marker": marker, "cliponaxis": False, "hoverinfo": "name"}
        )

    names = [f"{os.path.basename(point.run)}, {point.created}" for point in series.points]
    lines = [
        Line(
            metric.name, [(n, point.value) for n, point in enumerate(series.points, 1)], {"hovertext": names}
        ),
        marks("step", {step.run for step in series.steps}, "diamond-open"),
        marks("alarm", {point.run for point in series.points if point.alarm}, "circle-open"),
        marks("no result", {point.run for point in series.points if not point.value}, "x-thin-open"),
    ]
    x_title = f"run, from {series.points[0].created[:10]} to {series.points[-1].created[:10]}"
    ticks = {"dtick": 1} if len(names) < 8 else None
    return figures.lines(
        marked(f"{series.case} on {series.device}, {series.unit}", series.verified),
        lines,
        x_title,
        ticks,
        FROM_ZERO,
    )


def _history_answer(result: History, troubled: list[Series], runs: int) -> tuple[str, str]:
    """Return the page's headline and its tone."""
    bad = "slow" if result.metric == RATE.name else f"worse in {result.metric}"
    if troubled:
        return (
            f"{len(troubled)} of {count(len(result.series), 'case')} {bad} or failed in the latest run",
            "bad",
        )
    if steps := sum(len(series.steps) for series in result.series):
        return f"{count(steps, 'lasting step')} in {count(runs, 'run')}", "warn"
    judged = [series for series in result.in_latest_run if series.can_alarm and series.points[-1].value]
    if not any(series.can_alarm for series in result.in_latest_run):
        return f"Too few runs to show a step or an alarm: it takes {MIN_EARLIER_RUNS + 1} of a case", ""
    answer = f"No lasting step was found in {count(runs, 'run')}, and nothing {bad} in the latest"
    if unjudged := len(result.in_latest_run) - len(judged):
        return f"{answer}, but {count(unjudged, 'case')} could not be judged", ""
    return answer, "good"


def history_page(result: History) -> Page:
    """Build the page that shows each case over time, with the slow or failed cases first."""
    metric = named_metric(result.metric, result.better)
    runs = {point.run for series in result.series for point in series.points}
    troubled = [
        series
        for series in result.in_latest_run
        if series.points[-1].alarm == metric.regressed or series.points[-1].has_failed
    ]
    troubled_ids = {id(series) for series in troubled}
    ordered = sorted(result.series, key=lambda series: (id(series) not in troubled_ids, not series.steps))
    table, rest = _split([*history.HISTORY.document(result)])
    charts = several((_series(series, metric) for series in ordered), _MAX_SERIES)
    parts = [
        *rest,
        *titled("Rates over time" if metric is RATE else f"{metric.name} over time", [charts]),
        *titled("Every case", table),
    ]
    return Page("History", *_history_answer(result, troubled, len(runs)), "", parts)
