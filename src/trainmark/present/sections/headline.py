"""The opening of a run report: what ran, and its main result."""

import shlex

from trainmark.analysis.report import Report
from trainmark.analysis.score import Score, ScoreEntry
from trainmark.plan.options.frameworks import FRAMEWORKS, family
from trainmark.present.answer.comparisons import sentences, tallies
from trainmark.present.answer.trust import doubts, is_first_look
from trainmark.present.document import Document, caveats, count, marked, names, with_interval
from trainmark.present.sections import parity
from trainmark.present.sections.acceptance import acceptance_headline, action_lines, verdict_blocks
from trainmark.present.sections.accuracy import misses
from trainmark.present.sections.external import about_imported
from trainmark.present.sections.node_health import doubt_lines, fleet_headline, verdict_sentence
from trainmark.worker.status import Status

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
    said = [f"{title}: {marked(with_interval(score, score.unit), score.verified)}."]
    if score.departures:
        said.append(f"It is modified: it departs from the suite in {' and '.join(score.departures)}.")
    return " ".join([*said, *filter(None, [entry.note])])


def score_meaning(report: Report) -> list[str]:
    """Say what the run's score is and what it compares with, if it has one."""
    if not (score := next((entry.score for entry in report.scores if entry.score), None)):
        return []
    unit = "" if score.unit else " It has no unit, and alone it says nothing."
    return [
        "A score is the weighted geometric mean of the suite's rates for each rank, so higher is faster."
        f"{unit} It compares only with another run of the same suite, version and size"
        f"{', modified in the same way' * bool(score.departures)}: give both to `trainmark compare`."
    ]


def asked_scores(report: Report) -> list[ScoreEntry]:
    """Return the scores. If the user named workloads, a score that they cannot give goes unmentioned."""
    return [entry for entry in report.scores if entry.score or not report.names_workloads]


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
    is_of_suite = not report.names_workloads or report.score
    suite = f"Suite {report.suite.name} version {report.suite.version} at size" if is_of_suite else "Size"
    return (
        f"{suite} {report.size}, "
        f"{count(report.rounds or 0, 'round')} on {report.device_model} ({_device(report)}), "
        f"{', '.join([*releases, report.created.replace('T', ' ')])}."
    )


def inference_sentences(report: Report) -> list[str]:
    """Say which workloads are inference, if any is."""
    if not (workloads := list(dict.fromkeys(case.workload for case in report.cases if case.inference))):
        return []
    return [f"Inference, which is in no score and is never compared with training: {names(workloads)}."]


def text_opening(report: Report) -> Document:
    """Return the sentences with which a text or Markdown report starts."""
    if not report.has_begun:
        return [f"The run in {report.run} has not begun. `trainmark run --resume` starts it."]
    lines: Document = [about(report), *inference_sentences(report)]
    if not report.complete:
        lines.append(doubts(report)[0])
    if report.acceptance and report.fleet:
        return [*lines, *verdict_blocks(report), *doubt_lines(report.fleet)]
    if report.fleet:
        return [
            *lines,
            *median_host_sentences(report),
            verdict_sentence(report.fleet),
            *doubt_lines(report.fleet),
        ]
    return [*lines, *map(score_sentence, asked_scores(report))]


def _comparison_sentences(report: Report) -> list[str]:
    """Return a sentence for each comparison. Of many, only the clear ones get one, after the counts."""
    if len(report.comparisons) <= _MAX_SENTENCES:
        return sentences(report, report.comparisons)
    clear = [
        comparison
        for comparison in report.comparisons
        if comparison.verdict in ("faster", "slower") and not comparison.may_be_chance
    ]
    return [
        *_few(tallies(report.comparisons), "pairs of values, below"),
        *_few(sentences(report, clear[:_MAX_SENTENCES]), "clear differences, below", len(clear)),
    ]


def _compared(report: Report) -> str:
    """Return the result of a run's comparisons in one sentence, without its full stop."""
    compared = report.comparisons
    said = sentences(report, compared) if len(compared) == 1 else tallies(compared)
    if len(said) == 1:
        return said[0].partition(". ")[0].removesuffix(".")
    chance = sum(comparison.may_be_chance for comparison in compared)
    clear = sum(comparison.verdict in ("faster", "slower") for comparison in compared) - chance
    return (
        f"{f'{clear:,}' if clear else 'None'} of {count(len(compared), 'comparison')} "
        f"{'show' if clear > 1 else 'shows'} a clear difference"
        + f", and {chance:,} perhaps {'do' if chance > 1 else 'does'}"
        * bool(chance)
    )


def _is_unverified(report: Report) -> bool:
    return any(case.is_unverified for case in report.cases)


def _result(report: Report) -> str:
    rated = [case for case in report.cases if case.rate]
    if score := report.score:
        title = "Modified score" if score.departures else "Score"
        place = f" with {score_axes(report.scores[0])}" if len(report.scores) > 1 else ""
        return f"{title}{at_max(score)} {with_interval(score, score.unit)}{place}"
    if finals := sorted(case.accuracy.final.value for case in rated if case.accuracy):
        return "Accuracy on held-out images: " + " to ".join(
            dict.fromkeys(f"{finals[n]:.1%}" for n in (0, -1))
        )
    if report.comparisons:
        return _compared(report)
    if len(rated) == 1 and (rate := rated[0].rate):
        return f"{rated[0].workload}: {with_interval(rate, rated[0].marked_unit(rated[0].unit))}"
    return count(len(rated), "case") + (
        " with a rate" if _is_unverified(report) else " ran and passed verification"
    )


def _what_is_left(report: Report) -> str:
    done, planned = sum(len(case.rounds) for case in report.cases), len(report.cases) * (report.rounds or 0)
    if done < planned:
        return f"{done:,} of {count(planned, 'trial')} so far"
    return "the hosts' arithmetic and links are not checked" if report.fleet else "some results are missing"


def headline(report: Report) -> tuple[str, str]:
    """Return the run's result in one line, and its tone: good, bad, warn or empty."""
    bad = [case for case in report.cases if case.status not in (Status.OK, Status.PENDING)]
    if not report.has_begun:
        return "This run has not begun", "warn"
    if report.acceptance:
        return acceptance_headline(report, report.acceptance)
    if report.fleet and report.fleet.bad_hosts:
        faulty = [host.name for host in report.fleet.hosts if host.faults]
        hosts = f"{len(faulty):,} of {count(len(report.fleet.hosts), 'host')}"
        return f"{hosts} {'has a fault' if len(faulty) == 1 else 'have faults'}: {names(faulty)}", "bad"
    if len(report.cases) == len(bad) == 1:
        return f"{marked(bad[0].workload, not report.is_imported)} is not ok", "bad"
    if bad:
        cases = count(len(report.cases), "unverified case" if report.is_imported else "case")
        return (
            f"{len(bad):,} of {cases} {'is' if len(bad) == 1 else 'are'} not ok",
            "bad",
        )
    if report.lost_records:
        return f"Not complete: {count(len(report.lost_records), 'record')} missing or damaged", "warn"
    if not report.complete:
        return f"Not complete: {_what_is_left(report)}", "warn"
    if misses(report):
        return "The target accuracy was not reached", "bad"
    if not report.passed:
        return "The frameworks were not shown to compute the same", "bad"
    if report.fleet:
        return fleet_headline(report.fleet)
    if any(case.soak and case.soak.verdict == "falls" for case in report.cases):
        return "The rate did not hold through the soak", "warn"
    if _is_unverified(report):
        result, is_cut_short = _result(report), any(case.cut_short for case in report.cases)
        return ", ".join(filter(None, [result, caveats("unverified" in result, is_cut_short)])), "warn"
    if is_first_look(report):
        return f"{_result(report)}{', a first look' * bool(report.score or not report.comparisons)}", "warn"
    if any(entry.missing for entry in asked_scores(report)):
        return f"{_result(report)}, but a part of the suite did not run", "warn"
    return _result(report), "" if report.comparisons and not report.score else "good"


def tone_of(report: Report) -> str:
    """Return the headline's tone, which is never good for a run that leaves doubts."""
    tone = headline(report)[1]
    return "warn" if tone != "bad" and doubts(report) else tone


def _few(lines: list[str], what: str, total: int | None = None) -> list[str]:
    more = (len(lines) if total is None else total) - _MAX_SENTENCES
    return [*lines[:_MAX_SENTENCES], f"And {more:,} more {what}."] if more > 0 else lines


def _outcomes(report: Report) -> list[str]:
    if report.acceptance and report.fleet:
        return [*action_lines(report.acceptance, report.fleet), *doubt_lines(report.fleet)]
    if report.fleet:
        return [*doubt_lines(report.fleet), *median_host_sentences(report), *score_meaning(report)]
    scores = [*map(score_sentence, asked_scores(report))]
    is_score_headline = len(scores) <= 1 and report.score and report.passed
    said = f"{headline(report)[0]}."
    return [
        *(score_notes(report) if is_score_headline else _few(scores, "scores")),
        *score_meaning(report),
        *filter(None, (sentence.removeprefix(said).strip() for sentence in _comparison_sentences(report))),
    ]


def _resuming(report: Report) -> list[str]:
    if report.complete or report.is_imported or not report.has_begun:
        return []
    command = shlex.join(["trainmark", "submit" if report.jobs else "run", "--resume", report.run])
    return [f"If the run has stopped, `{command}` continues it."]


def key_findings(report: Report) -> list[str]:
    """Return the few sentences that a page shows under its headline."""
    return [
        *inference_sentences(report),
        *(parity.sentence(check) for check in report.parity if check.verdict != "passed"),
        *_few(misses(report), "cases that missed the target"),
        *_outcomes(report),
        *_resuming(report),
    ]
