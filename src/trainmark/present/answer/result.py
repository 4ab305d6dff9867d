"""The answer to what a run asked: a verdict on hosts, a score, a comparison or a rate."""

from trainmark.analysis.compare.paired import Comparison
from trainmark.analysis.report import Report
from trainmark.present.answer import comparisons
from trainmark.present.answer.trust import share_of
from trainmark.present.document import Document, Items, Toned, count, marked, with_interval
from trainmark.present.sections import parity
from trainmark.present.sections.acceptance import verdict_blocks
from trainmark.present.sections.accuracy import misses
from trainmark.present.sections.headline import (
    asked_scores,
    inference_sentences,
    median_host_sentences,
    score_sentence,
    tone_of,
)
from trainmark.present.sections.node_health import doubt_lines, fault_lines, verdict_sentence
from trainmark.present.sections.scaling import scaling_verdict
from trainmark.worker.status import Status

_MAX_SENTENCES = 4
_WHAT_A_SCORE_IS = (
    "A score is a weighted geometric mean of rates. Compare it only with one of the same suite and size."
)


def asked_comparisons(report: Report) -> list[Comparison]:
    """Return the comparisons, without those that a suite's own cases make, such as over its rank counts."""
    if report.names_workloads or report.is_imported or not report.scores:
        return report.comparisons
    varied = {axis for entry in report.scores for axis in entry.axes}
    weightless = {case.id for case in report.cases if not case.weight}
    return [each for each in report.comparisons if each.axis in varied or each.other_case in weightless]


def _comparisons(report: Report) -> list[str]:
    asked = asked_comparisons(report)
    lines = (
        comparisons.sentences(report, asked) if len(asked) <= _MAX_SENTENCES else comparisons.tallies(asked)
    )
    if any(comparison.axis == "ranks" for comparison in asked) and len(report.scaling) == 1:
        lines.append(scaling_verdict(report.scaling[0]))
    return lines


def _rates(report: Report) -> list[str]:
    rated = [(case, case.rate) for case in report.cases if case.rate]
    if len(report.cases) == 1 and rated:
        case, rate = rated[0]
        figure = with_interval(rate, case.marked_unit(case.unit))
        return [f"{case.workload}: {marked(figure, case.verified, case.cut_short)}."]
    which = share_of(len(rated), len(report.cases), "case").capitalize()
    if len(rated) == len(report.cases):
        return [f"{which} ran, at the rates below."]
    return [f"{which} {'has' if len(rated) == 1 else 'have'} a rate."] if rated else []


def _not_ok(report: Report) -> list[str]:
    if not (bad := sum(case.status not in (Status.OK, Status.PENDING) for case in report.cases)):
        return []
    which = share_of(bad, len(report.cases), "case").capitalize()
    return [f"{which} {'is' if bad == 1 else 'are'} not ok."]


def _of_hosts(report: Report) -> Document:
    assert report.fleet
    if report.acceptance:
        return [*verdict_blocks(report), *doubt_lines(report.fleet)]
    faults = fault_lines(report.fleet)  # never cut, as each one needs somebody's work
    return [
        verdict_sentence(report.fleet),
        *([Items(faults)] if faults else []),
        *doubt_lines(report.fleet),
        *median_host_sentences(report),
    ]


def answer(report: Report) -> Document:
    """Return the answer. Its first sentence has the tone of the whole run."""
    if report.fleet:
        blocks = _of_hosts(report)
    else:
        scores = [*map(score_sentence, asked_scores(report))]
        if len(scores) > _MAX_SENTENCES:
            scores = [
                *scores[:_MAX_SENTENCES],
                f"--full has {count(len(scores) - _MAX_SENTENCES, 'more score')}.",
            ]
        results = [*scores, *_comparisons(report)] or _rates(report)
        is_abstract = scores and report.score and not report.score.unit
        blocks = [
            *_not_ok(report),
            *misses(report),
            *(parity.sentence(check) for check in report.parity if check.verdict != "passed"),
            *results,
            *inference_sentences(report),
            *([_WHAT_A_SCORE_IS] if is_abstract else []),
        ]
    first, *rest = blocks or ["No case has a rate yet."]
    return [Toned(str(first), tone_of(report) or "strong"), *rest]
