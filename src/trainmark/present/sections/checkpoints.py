"""The sections of a run report on checkpoints."""

import collections
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trainmark.analysis.metrics.checkpoints import BYPASSED, Checkpoints
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import Estimate
from trainmark.plan.cases import case_id
from trainmark.plan.options.hostlist import fold
from trainmark.present.document import Document, Items, Table, count, number, span
from trainmark.present.sections.section import Section

_FIGURES: dict[str, Callable[[Checkpoints], Estimate | None]] = {
    "save, GB/s": lambda found: found.save_gigabytes_per_second,
    "restore, GB/s": lambda found: found.restore_gigabytes_per_second,
    "stall of a plain save, s": lambda found: found.stall_seconds,
    "stall of an asynchronous save, s": lambda found: found.async_stall_seconds,
    "asynchronous save until synced, s": lambda found: found.async_save_seconds,
}
_Measured = Sequence[tuple[CaseResult, Checkpoints]]


def _by_case(report: Report) -> dict[str, _Measured]:
    """Group the results by their case's id without its host."""
    grouped = collections.defaultdict(list)
    for case in report.cases:
        if case.checkpoints:
            grouped[case_id(case.workload, replace(case.axes, host=None))].append((case, case.checkpoints))
    return dict(grouped)


def _facts(found: Checkpoints) -> Iterator[str]:
    where = f" on {found.file_system}" if found.file_system else ""
    reads = (
        "The kernel counted the reads as coming from storage."
        if found.cache == BYPASSED
        else f"The reads are in doubt: {found.cache_reason}."
    )
    yield f"Each checkpoint of {number(found.total_bytes / 1e9)} GB{where} was read back intact. {reads}"
    if found.async_reason:
        yield f"There was no asynchronous save: {found.async_reason}."


def _sentences(name: str, measured: _Measured) -> Iterator[str]:
    hosts = collections.defaultdict(list)
    for case, found in measured:
        for fact in _facts(found):
            hosts[fact].append(str(case.axes.host))
    for fact, named in hosts.items():
        yield f"{name}{f' on {fold(named)}' if len(named) < len(measured) else ''}: {fact}"
    if (sharing := max(found.hosts_sharing for _, found in measured)) > 1:
        yield (
            f"{name}: Up to {count(sharing, 'host')} used the same storage at once, so a host's rate is its "
            "share. Their saves do not start together, so the rates do not add up to the storage's."
        )


def _rows(name: str, measured: _Measured) -> Iterator[list[str]]:
    [(_, found)] = measured
    for figure, read in _FIGURES.items():
        if estimate := read(found):
            yield [name, figure, number(estimate.value), span(estimate.low, estimate.high)]


def _fleet_rows(name: str, measured: _Measured) -> Iterator[list[str]]:
    for figure, read in _FIGURES.items():
        if by_host := {str(case.axes.host): value for case, found in measured if (value := read(found))}:
            pick = min if figure.endswith("GB/s") else max
            host, worst = pick(by_host.items(), key=lambda entry: entry[1].value)
            usual = statistics.median(estimate.value for estimate in by_host.values())
            yield [name, figure, number(usual), host, number(worst.value), span(worst.low, worst.high)]


def _checkpoints(report: Report) -> Document:
    cases = _by_case(report).items()
    rows_of = _fleet_rows if report.fleet else _rows
    values = [">median host", "worst host", ">its value"] if report.fleet else [">value"]
    return [
        Table(["case", "figure", *values, "95% interval"], [row for case in cases for row in rows_of(*case)]),
        Items([sentence for case in cases for sentence in _sentences(*case)]),
    ]


SECTIONS = (Section("Checkpoints", _checkpoints, runs="all", in_brief=True),)
