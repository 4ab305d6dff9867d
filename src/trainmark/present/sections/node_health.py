"""The sections of a run report on the hosts of an --each-host run."""

import collections
import statistics
from collections.abc import Sequence
from dataclasses import replace

from trainmark.analysis.acceptance.faults import UNCLEAR, CaseFault, Fault
from trainmark.analysis.acceptance.node_health import FleetVerdict, HostVerdict
from trainmark.analysis.finding import CANNOT_TELL
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.plan.cases import case_id
from trainmark.plan.options.hostlist import fold
from trainmark.present.document import Items, Table, count, marked, number
from trainmark.present.html.blocks import Part, Tile, Tiles
from trainmark.present.names import case_names
from trainmark.present.sections.causes import hardware_first, lines_by_cause
from trainmark.present.sections.section import Blocks, Collapsed, Section
from trainmark.store.artifacts.excerpts import Excerpts

_NEARLY_SLOW = 0.95


def faults_by_host(health: FleetVerdict) -> dict[str, list[Fault]]:
    """Return each host's faults and doubts, with those of the hardware first."""
    found = collections.defaultdict(list)
    for fault in hardware_first(health.found):
        found[fault.host].append(fault)
    return found


def _low_ratios(found: Sequence[Fault]) -> list[float]:
    return [fault.ratio for fault in found if isinstance(fault, CaseFault) and fault.ratio is not None]


def _worst_ratio(host: HostVerdict, found: Sequence[Fault]) -> float | None:
    """Return a host's lowest rate over the usual one. Its own rate, a mean, would hide a slow device."""
    return min(filter(None, (host.against_median, *_low_ratios(found))), default=None)


def _kinds(host: HostVerdict, found: Sequence[Fault]) -> list[str]:
    return list(dict.fromkeys(fault.kind for fault in found if fault.kind != UNCLEAR)) or [host.status]


def _score(host: HostVerdict) -> str:
    if host.score:
        return marked(number(host.score.value), host.score.verified)
    return f"{number(host.partial_score.value)} (partial)" if host.partial_score else "-"


def hosts_table(health: FleetVerdict, has_scores: bool = True) -> Table:
    found = faults_by_host(health)
    rows = [
        [
            host.name,
            ", ".join(_kinds(host, found[host.name])),
            *[_score(host)] * has_scores,
            f"{worst:.0%}" if (worst := _worst_ratio(host, found[host.name])) else "-",
            number(host.link_bytes_per_second and host.link_bytes_per_second / 1e6),
        ]
        for host in health.hosts
    ]
    is_at_max = any(host.score and host.score.is_at_max for host in health.hosts)
    score = ">score at max" if is_at_max else ">score"
    return Table(
        ["host", "status", *[score] * has_scores, ">worst against the usual rate", ">link, MB/s"], rows
    )


def name_on_any_host(case: CaseResult) -> str:
    """Return a case's id without its host."""
    return case_id(case.workload, replace(case.axes, host=None, partition=None))


def cases_table(report: Report) -> Table:
    """Show each case's slowest, median and fastest rate over the hosts, and where it shows a fault.

    Where each device runs a copy of the case, these are the rates of single devices.
    """
    grouped: dict[str, list[CaseResult]] = {}
    for case in report.cases:
        grouped.setdefault(name_on_any_host(case), []).append(case)
    named = case_names([cases[0] for cases in grouped.values()], ("host", "partition"))
    uses = collections.Counter(named.values())
    faults = report.fleet.faults if report.fleet else []
    faulty = {fault.case for fault in faults if isinstance(fault, CaseFault)}
    rows = []
    for long_name, cases in grouped.items():
        rated = [case.copy_rates or [case.rate.value] for case in cases if case.rate]
        rates = [rate for of_host in rated for rate in of_host]
        figures = [min(rates), statistics.median(rates), max(rates)] if rates else [None] * 3
        name = named[cases[0].id]
        rows.append(
            [
                marked(name if uses[name] == 1 else long_name, not cases[0].is_unverified),
                f"{len(rated)} of {len(cases)}",
                *map(number, figures),
                cases[0].unit,
                fold(str(case.axes.host) for case in cases if case.id in faulty) or "-",
            ]
        )
    header = ["case", ">hosts measured", ">slowest", ">median", ">fastest", "unit", "fault on"]
    return Table(header, rows) if faulty else Table(header[:-1], [row[:-1] for row in rows])


def fault_lines(health: FleetVerdict) -> list[str]:
    """Return a line for each cause of faults, with those of the hardware first. None is left out."""
    return lines_by_cause(health.faults)


def _unclear_hosts(health: FleetVerdict) -> list[HostVerdict]:
    return [host for host in health.hosts if host.doubts and not host.faults]


def doubt_lines(health: FleetVerdict) -> list[str]:
    """Return what the run cannot tell about its hosts, and what would settle it."""
    lines = []
    if unclear := _unclear_hosts(health):
        lines.append(
            f"{CANNOT_TELL} whether the low rates of {fold(host.name for host in unclear)} are faults: on "
            f"{unclear[0].name}, {unclear[0].doubts[0]}. Start a new run with more --rounds."
        )
    if len(health.hosts) == 1:
        lines.append(
            "A host's rates, hardware and results are judged against the other hosts. "
            "Add hosts, or check this one with --reference."
        )
    elif len(health.hosts) == 2 and health.links:
        lines.append("Two hosts have one link, so its bandwidth could not be compared with another's.")
    return lines


def fleet_headline(health: FleetVerdict) -> tuple[str, str]:
    """Return the result for hosts of which none has a fault, and its tone."""
    total = count(len(health.hosts), "host")
    if any(host.status == "pending" for host in health.hosts):
        return "No fault has been found so far, but not every host has finished", "warn"
    if len(health.hosts) == 1:
        return "The only host ran its cases, but there is no other to compare it with", "warn"
    if unclear := _unclear_hosts(health):
        return f"{len(unclear):,} of {total} may be slow", "warn"
    return f"No fault was found in {total}", "good"


def verdict_sentence(health: FleetVerdict) -> str:
    """Name the bad hosts as a host list, or say what is known if there are none."""
    if bad := [host for host in health.hosts if host.faults]:
        return f"Bad hosts ({len(bad)} of {count(len(health.hosts), 'host')}): {health.bad_hosts}"
    return f"{fleet_headline(health)[0]}."


def _tile(host: HostVerdict, found: Sequence[Fault]) -> Tile:
    share, kinds = _worst_ratio(host, found), _kinds(host, found)
    if host.faults:
        tone = "bad"
    elif host.doubts or (share and share < _NEARLY_SLOW):
        tone = "warn"
    else:
        tone = "good" if share and host.status == "ok" else ""
    value = f"{share:.0%}" if share and (host.status == "ok" or _low_ratios(found)) else kinds[0]
    return Tile(host.name, value, "; ".join(host.faults + host.doubts) or host.status, tone)


def _host_map(report: Report) -> Tiles | None:
    if not report.fleet:
        return None
    found = faults_by_host(report.fleet)
    return Tiles([_tile(host, found[host.name]) for host in report.fleet.hosts])


def _faults(report: Report) -> Blocks:
    return [Items(fault_lines(report.fleet))] if report.fleet else []


def _doubts(report: Report) -> Blocks:
    doubts = [fault for fault in report.fleet.found if fault.kind == UNCLEAR] if report.fleet else []
    lines = lines_by_cause(doubts)
    return [Collapsed(f"{count(len(lines), 'low rate')} that may be no fault", Items(lines))]


def _bad_host_list(report: Report, excerpts: Excerpts) -> list[Part]:
    """Return the list of bad hosts for a page. Text and Markdown have it in their opening."""
    return [verdict_sentence(report.fleet)] if report.fleet and report.fleet.bad_hosts else []


def _hosts(report: Report) -> Blocks:
    if not (fleet := report.fleet):
        return []
    has_scores = not report.names_workloads or any(host.score for host in fleet.hosts)
    return [Collapsed("The figures of every host", hosts_table(fleet, has_scores))]


def _rates(report: Report) -> Blocks:
    has_copies = any(case.copy_rates for case in report.cases)
    note = "Where each device ran its own copy of a case, these are the rates of single devices."
    return [cases_table(report), note * has_copies]


def _earlier_attempts(report: Report) -> Blocks:
    lines = [
        f"{name} was tested again. At first: {'; '.join(first_faults)}"
        for attempt in report.earlier_attempts
        for name, first_faults in attempt.hosts.items()
    ]
    return [Items(lines)]


FAULTS = Section("Faults", _faults, page_extras=_bad_host_list, runs="each_host")
SECTIONS = (
    Section(
        "Hosts",
        _hosts,
        chart=_host_map,
        caption="Each host's worst case, or that of its slow device, against the usual rate. Red hosts have "
        f"a fault. Amber ones have none that is proven, but are below {_NEARLY_SLOW:.0%} or in doubt.",
        runs="each_host",
    ),
    Section("Rates across the hosts", _rates, runs="each_host"),
    Section("Low rates that may be noise", _doubts, runs="each_host"),
    Section("Earlier attempts", _earlier_attempts, runs="each_host"),
)
