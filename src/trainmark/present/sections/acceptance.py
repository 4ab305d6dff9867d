"""The verdict of a suite that accepts a cluster, and the probes' rates against their healthy ranges."""

import collections
import statistics

from trainmark.analysis.acceptance.faults import NotChecked
from trainmark.analysis.acceptance.node_health import FleetVerdict
from trainmark.analysis.acceptance.verdict import FAIL, PASS, Acceptance
from trainmark.analysis.expectation import LOW, UNKNOWN, Expectation
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.plan.options.hostlist import fold
from trainmark.present.document import Document, Items, Table, count, number
from trainmark.present.sections.causes import parts_by_cause
from trainmark.present.sections.node_health import faults_by_host, name_on_any_host
from trainmark.present.sections.section import Blocks, Section


def acceptance_headline(report: Report, acceptance: Acceptance) -> tuple[str, str]:
    """Return the verdict in one line, and its tone."""
    hosts = report.fleet.hosts if report.fleet else []
    total = count(len(hosts), "host")
    if acceptance.verdict == FAIL and acceptance.drain:
        return f"FAIL: drain {len(acceptance.look_at):,} of {total}: {acceptance.drain}", "bad"
    if acceptance.verdict == FAIL and acceptance.shared_faults:
        return "FAIL: the hosts share a fault, and draining would not remove it", "bad"
    if acceptance.verdict == FAIL:
        return "FAIL: no case could run", "bad"
    if acceptance.verdict != PASS:
        return f"No verdict yet: no fault has been found so far in {total}", "warn"
    doubted = sum(bool(host.doubts) for host in hosts)
    caveats = [f"{doubted:,} may be slow"] * bool(doubted)
    caveats += ["not everything could be checked"] * bool(acceptance.not_checked)
    but = f", but {' and '.join(caveats)}" if caveats else ""
    return f"PASS: no fault was found in {total}{but}", "warn" if caveats else "good"


def action_lines(acceptance: Acceptance, fleet: FleetVerdict) -> list[str]:
    """Return what to look at: on each set of hosts with the same parts, and for each shared fault."""
    hosts, faults = collections.defaultdict(list), faults_by_host(fleet)
    for host, parts in acceptance.look_at.items():
        hosts["; ".join(parts_by_cause(parts, faults[host]))].append(host)
    return [
        *(f"{fold(names)}: look at {parts}." for parts, names in hosts.items()),
        *(
            f"Shared by {fault.hosts}: {fault.text.rstrip('.')}. Look at {fault.part}."
            for fault in acceptance.shared_faults
        ),
    ]


def _not_checked(check: NotChecked) -> str:
    where, reason = f" on {check.hosts}" * bool(check.hosts), check.reason.rstrip(".")
    return (
        f"{reason}."
        if reason.startswith(f"{check.what} ") and not where
        else f"{check.what}{where}: {reason}."
    )


def verdict_blocks(report: Report) -> Document:
    """Return the verdict and what to do about it."""
    if not ((acceptance := report.acceptance) and report.fleet):
        return []
    lines = action_lines(acceptance, report.fleet)
    return [f"{acceptance_headline(report, acceptance)[0]}.", *([Items(lines)] if lines else [])]


def _verdicts(expectations: list[Expectation], is_fleet: bool) -> str:
    counts = collections.Counter(expected.verdict for expected in expectations)
    if len(counts) == 1 or not is_fleet:
        return next(iter(counts))
    worst = LOW if counts[LOW] else UNKNOWN
    return f"{worst} on {counts[worst]:,} of {count(len(expectations), 'host')}"


def _ranges(report: Report) -> Blocks:
    """List each probe that has a healthy range. Of many hosts, it shows the median host's rate."""
    grouped: dict[tuple[str, str, str | None], list[tuple[CaseResult, Expectation]]] = {}
    for case in report.cases:
        if (expected := case.expectation) and expected.low:
            name = name_on_any_host(case)
            key = (name, expected.describe_range(case.unit), expected.source)
            grouped.setdefault(key, []).append((case, expected))
    rows = [
        (
            name,
            statistics.median(case.rate.value for case, _ in cases if case.rate),
            healthy,
            _verdicts([expected for _, expected in cases], bool(report.fleet)),
            cases[0][1],
        )
        for (name, healthy, _), cases in grouped.items()
    ]
    rows += [
        (rate.what, rate.gb_per_second, expected.describe_range("GB/s"), expected.verdict, expected)
        for rate in (report.acceptance.network if report.acceptance else ())
        if (expected := rate.expectation).low
    ]
    table = Table(
        ["case", ">median rate", "healthy range", "verdict"],
        [[name, number(rate), healthy, verdict] for name, rate, healthy, verdict, _ in rows],
    )
    sources = [
        f"{name}: {expected.source}." + f" Here {expected.reason}." * bool(expected.reason)
        for name, *_, expected in rows
    ]
    return [table, "The ranges rest on these sources.", Items(sources)] if rows else []


SECTIONS = (
    Section(
        "Not checked",
        lambda report: (
            [Items([*map(_not_checked, report.acceptance.not_checked)])] if report.acceptance else []
        ),
        runs="each_host",
        in_brief=True,
    ),
    Section("Against healthy machines", _ranges, runs="all", in_brief=True),
)
