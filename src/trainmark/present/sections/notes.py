"""The warnings and caveats of a run."""

import collections
from collections.abc import Iterator

from trainmark.analysis.compare.across_runs import CAVEAT
from trainmark.analysis.finding import Finding
from trainmark.analysis.report import DataUse, Report
from trainmark.analysis.stats import MIN_ROUNDS
from trainmark.present.answer.trust import is_first_look
from trainmark.present.document import Items, count, names
from trainmark.present.sections.section import Blocks, Collapsed

_MAX_OPEN_LINES = 12
_MAX_CASES_IF_SHORT = 3


def _size(data: DataUse) -> str:
    what = {"images": f"images in {data.classes} classes", "text": "tokens", "pairs": "pairs of sentences"}
    return f"{data.items:,} {what[data.kind]}"


def _data_notes(report: Report) -> list[str]:
    lines = [f"{data.name} ({_size(data)}) was read by {', '.join(data.workloads)}." for data in report.data]
    readers = {workload for data in report.data for workload in data.workloads}
    others = list(dict.fromkeys(case.workload for case in report.cases if case.workload not in readers))
    if report.data and others:
        lines.append(f"These kept their generated input: {', '.join(others)}.")
    return lines


def _with_cases(report: Report, finding: Finding, is_short: bool) -> str:
    cases = finding.cases
    if not cases or (len(cases) == len(report.cases) and (report.is_imported or is_short)):
        return finding.message
    which = count(len(cases), "case") if is_short and len(cases) > _MAX_CASES_IF_SHORT else names(cases)
    return f"{which}: {finding.message}"


def notes(report: Report, is_short: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the topic and the text of each note. A short one counts its cases if they are many."""
    yield from (("data", line) for line in _data_notes(report))
    yield from ((finding.kind, _with_cases(report, finding, is_short)) for finding in report.findings)
    if transports := sorted(
        {name for case in report.cases if len(set(case.hosts)) > 1 for name in case.transports}
    ):
        yield "transports", f"Transports of the cases on several hosts: {', '.join(transports)}."
    if not all(comparison.paired for comparison in report.comparisons):
        sources = "logs" if report.is_imported else "jobs"
        yield "unpaired ratios", f"Unpaired ratios come from different {sources}. {CAVEAT}"
    for problem in report.problems:
        if problem.affects_rates:
            yield "the machine", f"{problem.problem} {problem.fix}"
    if is_first_look(report):
        yield (
            "first look",
            f"Fewer than {MIN_ROUNDS} rounds give no interval: take such a rate as a first look.",
        )


def note_blocks(report: Report) -> Blocks:
    """List the notes. A page folds those of a topic that occurs very often."""
    lines, repeated, seen = list[str](), list[str](), collections.Counter[str]()
    for topic, text in notes(report):
        seen[topic] += 1
        (lines if seen[topic] <= _MAX_OPEN_LINES else repeated).append(text)
    return [Items(lines), Collapsed(f"{count(len(repeated), 'more warning')} like these", Items(repeated))]
