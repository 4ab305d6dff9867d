"""The opening of a run report: what ran, and its main result."""

import collections

from trainmark.analysis.compare import files
from trainmark.analysis.compare.paired import Comparison
from trainmark.analysis.report import Report
from trainmark.analysis.score import Score, ScoreEntry
from trainmark.plan.options.frameworks import FRAMEWORKS, family
from trainmark.present.document import (
    Document,
    caveats,
    count,
    marked,
    names,
    number,
    shown_verdict,
    span,
    with_interval,
)
from trainmark.present.html.charts import describe_value, places
from trainmark.present.sections import parity
from trainmark.present.sections.acceptance import acceptance_headline, action_lines, verdict_blocks
from trainmark.present.sections.accuracy import misses
from trainmark.present.sections.external import about_imported
from trainmark.present.sections.node_health import doubt_lines, fault_lines, fleet_headline, verdict_sentence
from trainmark.worker.status import Status

INCOMPLETE = "This run is not complete. Results use the rounds finished so far."
_MAX_SENTENCES = 12


def at_max(score: Score) -> str:
    """Return the label for a score measured with --tuning max, or an empty string."""
    return " at max" if score.is_at_max else ""


def score_axes(entry: ScoreEntry) -> str:
    """Name the axis values that a score belongs to."""
    return ", ".join(f"{axis} {value}" for axis, value in entry.axes.items())


def score_sentence(entry: ScoreEntry) -> str:
    """State a score with its caveats, or say why there is none."""
    place = f" ({score_axes(entry)})" if entry.axes else ""
    lacking = f"No score{place}: the suite also needs {names(entry.missing)} to be ok."
    if not (score := entry.score or entry.partial_score):
        return lacking
    if entry.score:
        title = f"Score{at_max(score)}{place}"
    else:
        title = f"{lacking} Partial score{at_max(score)}, not comparable with a whole one"
    sentences = [f"{title}: {marked(with_interval(score, score.unit), score.verified)}."]
    if score.departures:
        sentences.append(f"It is modified: it departs from the suite in {' and '.join(score.departures)}.")
    return " ".join([*sentences, *filter(None, [entry.note])])


def score_notes(report: Report) -> list[str]:
    """Return the notes on the scores, for a page that shows a score without its sentence."""
    return list(dict.fromkeys(entry.note for entry in report.scores if entry.note and entry.score))


def median_host_sentences(report: Report) -> list[str]:
    if not (score := report.score):
        return []
    value = marked(with_interval(score, score.unit), score.verified)
    return [f"The median host's score{at_max(score)}: {value}.", *score_notes(report)]


def _device(report: Report) -> str:
    kernels = dict.fromkeys(case.kernels for case in report.cases if case.kernels and report.device == "cuda")
    return ", ".join([str(report.device), *filter(None, kernels)])


def about(report: Report) -> str:
    """Say in a sentence what ran, on which device, and when."""
    if report.is_imported:
        return about_imported(report)
    releases = dict.fromkeys(
        f"{FRAMEWORKS[name].title} {stack.versions[name]}"
        for name in dict.fromkeys(family(case.axes.framework) for case in report.cases)
        for stack in report.stacks
        if stack.versions.get(name)
    )
    return (
        f"Suite {report.suite.name} version {report.suite.version} at size {report.size}, "
        f"{count(report.rounds or 0, 'round')} on {report.device_model} ({_device(report)}), "
        f"{', '.join([*releases, report.created.replace('T', ' ')])}."
    )


def _why_incomplete(report: Report) -> str:
    if not report.lost_records:
        return INCOMPLETE
    return f"This run is not complete, as it has lost records, such as {report.lost_records[0]}."


def text_opening(report: Report) -> Document:
    """Return the sentences with which a text or Markdown report starts."""
    if not report.has_begun:
        return [f"The run in {report.run} has not begun. `trainmark run --resume` starts it."]
    lines: Document = [about(report)]
    if not report.complete:
        lines.append(_why_incomplete(report))
    if report.acceptance and report.fleet:
        return [*lines, *verdict_blocks(report), *doubt_lines(report.fleet)]
    if report.fleet:
        return [
            *lines,
            *median_host_sentences(report),
            verdict_sentence(report.fleet),
            *doubt_lines(report.fleet),
        ]
    return [*lines, *map(score_sentence, report.scores)]


def _compared(report: Report, comparison: Comparison) -> str:
    workload_cases = [case for case in report.cases if case.workload == comparison.workload]
    place = places(workload_cases, (comparison.axis,))[comparison.other_case]
    sides = [describe_value(comparison.axis, value) for value in (comparison.other, comparison.baseline)]
    interval = (
        "" if comparison.ratio.low is None else f" ({span(comparison.ratio.low, comparison.ratio.high)})"
    )
    verdict = {"same": "the same", "unclear": "not settled"}.get(comparison.verdict, comparison.verdict)
    verdict = shown_verdict(verdict, comparison.may_be_chance)
    doubt = f", but parity {comparison.parity}" if comparison.parity not in (None, "passed") else ""
    ratio = f"{sides[0]} at {number(comparison.ratio.value)} times the rate of {sides[1]}{interval}"
    if comparison.axis == files.WORKLOAD:
        others = [change.what.replace("_", " ") for change in comparison.also_differs]
        caveat = f"; they also differ in {', '.join(others)}" if others else ""
        return f"{place and f'With {place}: '}{ratio}, {verdict}{caveat}"
    return f"{comparison.workload}{place and f' ({place})'}: {ratio}, {verdict}{doubt}"


def _is_unverified(report: Report) -> bool:
    return any(case.is_unverified for case in report.cases)


def _result(report: Report) -> str:
    rated = [case for case in report.cases if case.rate]
    if score := report.score:
        title = "Modified score" if score.departures else "Score"
        return f"{title}{at_max(score)} {with_interval(score, score.unit)}"
    if finals := sorted(case.accuracy.final.value for case in rated if case.accuracy):
        return "Accuracy on held-out images: " + " to ".join(
            dict.fromkeys(f"{finals[n]:.1%}" for n in (0, -1))
        )
    if len(report.comparisons) == 1:
        return _compared(report, report.comparisons[0])
    if report.comparisons:
        verdicts = collections.Counter(
            shown_verdict(comparison.verdict, comparison.may_be_chance) for comparison in report.comparisons
        )
        return f"{count(len(report.comparisons), 'comparison')}: " + ", ".join(
            f"{n} {name}" for name, n in verdicts.items()
        )
    if len(rated) == 1 and (rate := rated[0].rate):
        return f"{rated[0].workload}: {with_interval(rate)} {rated[0].unit}"
    return count(len(rated), "case") + (
        " with a rate" if _is_unverified(report) else " ran and passed verification"
    )


def headline(report: Report) -> tuple[str, str]:
    """Return the run's result in one line, and its tone: good, bad, warn or empty."""
    bad = [case for case in report.cases if case.status not in (Status.OK, Status.PENDING)]
    if not report.has_begun:
        return "This run has not begun", "warn"
    if report.acceptance:
        return acceptance_headline(report, report.acceptance)
    if report.fleet and report.fleet.bad_hosts:
        faulty = [host.name for host in report.fleet.hosts if host.faults]
        return f"{len(faulty):,} of {count(len(report.fleet.hosts), 'host')} failed: {names(faulty)}", "bad"
    if bad:
        cases = count(len(report.cases), "unverified case" if report.is_imported else "case")
        return (
            f"{len(bad):,} of {cases} {'is' if len(bad) == 1 else 'are'} not ok",
            "bad",
        )
    if report.lost_records:
        return f"Not complete: {count(len(report.lost_records), 'record')} missing or damaged", "warn"
    if not report.complete:
        done = sum(len(case.rounds) for case in report.cases)
        return (
            f"Not complete: {done:,} of {count(len(report.cases) * (report.rounds or 0), 'trial')} so far",
            "warn",
        )
    if misses(report):
        return "The target accuracy was not reached", "bad"
    if not report.passed:
        return "The frameworks were not shown to compute the same", "bad"
    if report.fleet:
        return fleet_headline(report.fleet)
    if any(case.soak and case.soak.verdict == "falls" for case in report.cases):
        return "The rate did not hold through the soak", "warn"
    if _is_unverified(report):
        is_cut_short = any(case.cut_short for case in report.cases)
        return f"{_result(report)}, {caveats(False, is_cut_short)}", "warn"
    return _result(report), "" if report.comparisons and not report.score else "good"


def _few(lines: list[str], what: str, total: int | None = None) -> list[str]:
    more = (len(lines) if total is None else total) - _MAX_SENTENCES
    return [*lines[:_MAX_SENTENCES], f"And {more:,} more {what}."] if more > 0 else lines


def _outcomes(report: Report) -> list[str]:
    if report.acceptance and report.fleet:
        return [*_few(action_lines(report.acceptance), "faults, below"), *doubt_lines(report.fleet)]
    if report.fleet:
        return [
            *_few(fault_lines(report.fleet), "bad hosts, below"),
            *doubt_lines(report.fleet),
            *median_host_sentences(report),
        ]
    ran = {case.workload for case in report.cases}
    scores = [score_sentence(entry) for entry in report.scores if ran.issuperset(entry.missing)]
    is_score_headline = len(scores) <= 1 and report.score and report.passed
    clear = [
        comparison
        for comparison in report.comparisons
        if comparison.verdict in ("faster", "slower") and not comparison.may_be_chance
    ]
    differences = [f"{_compared(report, comparison)}." for comparison in clear[:_MAX_SENTENCES]]
    is_headline = len(clear) == 1 and headline(report)[0] == _compared(report, clear[0])
    return [
        *(score_notes(report) if is_score_headline else _few(scores, "scores")),
        *([] if is_headline else _few(differences, "clear differences, below", len(clear))),
    ]


def key_findings(report: Report) -> list[str]:
    """Return the few sentences that a page shows under its headline."""
    return [
        *([] if report.complete or not report.cases else [_why_incomplete(report)]),
        *(parity.sentence(check) for check in report.parity if check.verdict != "passed"),
        *_few(misses(report), "cases that missed the target"),
        *_outcomes(report),
    ]
