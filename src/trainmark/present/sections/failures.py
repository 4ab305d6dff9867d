"""The section of a run report on the cases that are not ok."""

import collections
import os
from collections.abc import Sequence

from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.present.document import Items, Verbatim, count, names
from trainmark.present.html.blocks import Box, Fold, Folds, Part, titled
from trainmark.present.names import case_names
from trainmark.present.sections.section import Blocks, Section
from trainmark.store.artifacts.excerpts import Excerpts, LogExcerpt
from trainmark.worker.status import Status

_MAX_BOXES = 12


def _not_ok(report: Report) -> list[CaseResult]:
    listed_apart = {check.what for check in report.fleet.cases_not_run} if report.fleet else set()
    return [
        case
        for case in report.cases
        if case.status not in (Status.OK, Status.PENDING) and case.workload not in listed_apart
    ]


def _line(report: Report, case: CaseResult) -> str:
    line = f"{case.id}: {case.status}: {case.reason}"
    if case.log and case.status != Status.UNSUPPORTED:
        return f"{line} (log: {os.path.join(report.run, case.log)})"
    return line


def lines_by_cause(report: Report) -> list[str]:
    """Return a line for each cause of cases that are not ok, with the log of the first such case."""
    alike = collections.defaultdict(list)
    for case in sorted(_not_ok(report), key=lambda case: case.status == Status.UNSUPPORTED):
        alike[case.status, case.reason].append(case)
    return [
        names([case.id for case in cases]) + _line(report, cases[0]).removeprefix(cases[0].id)
        for cases in alike.values()
    ]


def _blocks(report: Report) -> Blocks:
    return [Items([_line(report, case) for case in _not_ok(report)])]


def first_steps(report: Report, case: CaseResult, log: LogExcerpt | None) -> list[Part]:
    """Return what someone needs to mend a case: their own line, the log's path and the command."""
    parts: list[Part] = []
    if log and (line := log.own_line):
        parts.append(
            f"The traceback's last line in your own code is {line.file}:{line.number}, in {line.function}."
        )
        parts += [Verbatim(line.source)] if line.source else []
    if case.log and case.status != Status.UNSUPPORTED:
        parts.append(f"Log: {os.path.join(report.run, log.path if log else case.log)}")
        parts += ["To repeat it:", Verbatim(case.command)] if case.command else []
    return parts


def _listing(report: Report, label: str, cases: Sequence[CaseResult]) -> Fold:
    return Fold([label, ""], [Items([_line(report, case) for case in cases])])


def _box(report: Report, cases: Sequence[CaseResult], named: dict[str, str], excerpts: Excerpts) -> Box:
    """Show the cases that ended for one reason, with the log and the command of the first."""
    first, log = cases[0], excerpts.logs.get(cases[0].id)
    steps = first_steps(report, first, log)
    folds = [Fold(["The end of the log", ""], [Verbatim(log.tail)], prints=False)] if log and log.tail else []
    if len(cases) > 1:
        steps = [*steps, f"That log and that command are those of {named[first.id]}."] if steps else []
        folds.append(_listing(report, f"Each of these {len(cases):,} cases", cases))
    return Box(
        f"{names([named[case.id] for case in cases])}: {first.status}",
        [str(first.reason), *steps, *([Folds(folds)] if folds else [])],
        "warn" if first.status == Status.UNSUPPORTED else "bad",
    )


class _Failures(Section):
    """A page has a box for each reason in place of the list, as only it reads the logs."""

    def for_page(self, report: Report, excerpts: Excerpts) -> list[Part]:
        alike = collections.defaultdict(list)
        for case in _not_ok(report):
            log = excerpts.logs.get(case.id)
            alike[case.status, case.reason, log and log.own_line].append(case)
        if not alike:
            return []
        groups = sorted(alike.values(), key=lambda cases: cases[0].status == Status.UNSUPPORTED)
        named = case_names(report.cases)
        parts: list[Part] = [_box(report, cases, named, excerpts) for cases in groups[:_MAX_BOXES]]
        if rest := [case for cases in groups[_MAX_BOXES:] for case in cases]:
            parts.append(Folds([_listing(report, count(len(rest), "more case"), rest)]))
        return titled(str(self.title), parts)


NOT_OK = _Failures("Not ok", _blocks, runs="all")
