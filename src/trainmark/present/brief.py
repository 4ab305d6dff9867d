"""A run's short report: the answer, how far to trust it, a table, what to do next, and where the page is."""

import os
import shlex
from collections.abc import Sequence

from trainmark.analysis.report import Report
from trainmark.analysis.stats import MIN_ROUNDS
from trainmark.present.answer import trust
from trainmark.present.answer.result import answer, asked_comparisons
from trainmark.present.answer.table import main_table
from trainmark.present.document import Document, Items, Lines, Toned, as_text, count, names
from trainmark.present.sections import SECTIONS
from trainmark.present.sections.failures import lines_by_cause
from trainmark.present.sections.headline import about, text_opening
from trainmark.present.sections.notes import notes
from trainmark.present.sections.timing import method_sentences
from trainmark.present.tidying import short_names, tidied

_MAX_LINES = 40
_MAX_FAILURES = 3
_MIN_NOTE_LINES = 4
# The doubts under the answer say these already.
_SAID_ABOVE = ("unverified", "cut short", "first look")
# These decide what a rate means, so they come before the others, in this order.
_FIRST_KINDS = ("device", "damaged", "low", "sockets", "unlike hosts", "ignored", "other load", "throttled")


def _shortest(path: str) -> str:
    """Return a path as the user would type it here."""
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative


def _next_steps(report: Report, run: str) -> list[str]:
    steps, is_folder = [], os.path.isdir(report.run) and not report.is_imported
    verb = "submit" if report.jobs else "run"
    needed = [comparison.rounds_to_settle or 0 for comparison in asked_comparisons(report)]
    if not report.complete and is_folder:
        steps.append(f"To finish it: trainmark {verb} --resume {run}")
    elif is_folder and (report.fleet.bad_hosts if report.fleet else any(case.log for case in report.cases)):
        steps.append(f"After a fix: trainmark {verb} --resume {run} --retry-failed")
    elif is_folder and trust.is_first_look(report):
        steps.append(f"For intervals, run it again with --rounds {MIN_ROUNDS} or more, and without --quick.")
    elif is_folder and len(needed) > 1 and any(needed):
        steps.append(f"For clearer verdicts, run it again with --rounds {min(filter(None, needed))} or more.")
    return steps


def _ending(report: Report) -> Lines:
    run, page = shlex.quote(_shortest(report.run)), os.path.join(report.run, "report.html")
    return Lines(
        [
            *_next_steps(report, run),
            f"Every section: trainmark report {run} --full",
            f"The page: {_shortest(page)}"
            if os.path.isfile(page)
            else f"For a page: trainmark report {run} --format html --output report.html",
        ],
        is_wrapped=False,
    )


def _failures(report: Report) -> Document:
    lines = [] if report.fleet else lines_by_cause(report)  # the answer has a fleet's faults
    if (more := len(lines) - _MAX_FAILURES) > 1:
        lines = [*lines[:_MAX_FAILURES], f"--full has {more:,} more causes."]
    return [Items(lines)] if lines else []


def _fitted(found: Sequence[tuple[str, str]], room: int, case_names: dict[str, str]) -> list[str]:
    """Return as many notes as fit in so many lines, and then the topics of the others."""
    for shown in range(min(len(found), room), -1, -1):
        lines = [text for _, text in found[:shown]]
        if left := [kind for kind, _ in found[shown:]]:
            lines.append(f"--full has {count(len(left), 'more note')}, on {names([*dict.fromkeys(left)])}.")
        if as_text([*tidied([Items(lines)], case_names)]).count("\n") <= room:
            break
    return lines


def _by_importance(report: Report) -> list[tuple[str, str]]:
    found = [note for note in notes(report, is_short=True) if note[0] not in _SAID_ABOVE]
    if any(each.interleaved_pairs < each.pairs for each in asked_comparisons(report)):
        found += [("timing", sentence) for sentence in method_sentences(report)]
    kinds = [kind for kind, _ in found]

    def rank(index: int) -> tuple[bool, int]:
        kind = kinds[index]
        return kinds.index(kind) < index, _FIRST_KINDS.index(kind) if kind in _FIRST_KINDS else len(
            _FIRST_KINDS
        )

    return [found[index] for index in sorted(range(len(found)), key=rank)]


def _joined(blocks: Document) -> Document:
    """Put sentences that follow each other on lines of their own, with no empty line between them."""
    joined: Document = []
    for block in blocks:
        last = joined[-1] if joined else None
        if isinstance(block, str) and isinstance(last, Lines):
            joined[-1] = Lines([*last.lines, block])
        else:
            joined.append(Lines([block]) if isinstance(block, str) else block)
    return joined


def brief(report: Report) -> Document:
    """Return the short report. Notes give way to keep it on one screen, and those left out are named."""
    if not report.has_begun:
        return text_opening(report)
    asked = (
        block for section in SECTIONS if section.is_in_brief(report) for block in section.for_text(report)
    )
    doubts, case_names = " ".join(trust.doubts(report)), short_names(report)
    basis = [*filter(None, [Toned(doubts, "warn"), trust.assurance(report), about(report)])]
    opening = [*_joined([*tidied(answer(report), case_names)]), Lines(basis)]
    rest = [
        *tidied([*main_table(report), *asked], case_names, keeps_columns=not report.fleet),
        _ending(report),
    ]
    failures = [*tidied(_failures(report), case_names)]
    room = _MAX_LINES - 1 - as_text([*opening, *failures, *rest]).count("\n")
    shown = _fitted(_by_importance(report), max(_MIN_NOTE_LINES, room), case_names)
    return [*opening, *failures, *tidied([Items(shown)] if shown else [], case_names), *rest]
