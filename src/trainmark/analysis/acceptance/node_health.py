"""Gathers the faults of each host of an --each-host run."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainmark.analysis.acceptance.case_faults import judge_cases, slow_cases
from trainmark.analysis.acceptance.device_links import device_link_faults
from trainmark.analysis.acceptance.fabric import FabricVerdict, judge_fabric
from trainmark.analysis.acceptance.faults import UNCLEAR, Fault, NotChecked
from trainmark.analysis.acceptance.hardware import hardware_faults, wrong_results
from trainmark.analysis.acceptance.health import HealthVerdict, judge_health
from trainmark.analysis.acceptance.host_links import bad_links, best_links, current_links
from trainmark.analysis.acceptance.storage import slow_restores
from trainmark.analysis.bulky import NOT_IN_JSON
from trainmark.analysis.results import CaseResult
from trainmark.analysis.score import Score, ScoreEntry
from trainmark.plan.options.hostlist import fold
from trainmark.store.records import Link, Run, Setup
from trainmark.worker.status import Status


@dataclass(frozen=True)
class HostVerdict:
    """The health of one host, compared with the other hosts."""

    name: str
    status: str  # "ok", "pending", "unclear", or the first fault's kind
    score: Score | None
    partial_score: Score | None
    against_median: float | None  # its worst case's rate over the usual one, where other hosts have a rate
    link_bytes_per_second: float | None  # with its best partner
    faults: list[str]
    doubts: list[str] = field(default_factory=list)  # low rates that noise could explain
    look_at: list[str] = field(default_factory=list)  # the parts that its own faults point to


@dataclass(frozen=True)
class SharedFault:
    """A fault that draining its hosts would not remove, such as a switch's."""

    hosts: str  # as a host list
    part: str
    text: str


@dataclass(frozen=True)
class FleetVerdict:
    """The health of every host of an --each-host run."""

    hosts: list[HostVerdict]
    bad_hosts: str  # as a host list
    links: list[Link]
    fabric: FabricVerdict | None = None
    health: HealthVerdict = field(default_factory=HealthVerdict)
    shared_faults: list[SharedFault] = field(default_factory=list)
    cases_not_run: list[NotChecked] = field(default_factory=list)  # that no host supports, in an acceptance
    # Every fault and doubt in full, of which `hosts` has the texts.
    found: list[Fault] = field(default_factory=list, metadata={NOT_IN_JSON: True})

    @property
    def faults(self) -> list[Fault]:
        return [fault for fault in self.found if fault.kind != UNCLEAR]


def _parts(faults: Sequence[Fault]) -> list[str]:
    """Return the parts to look at. A device's own part makes the same part of the whole host redundant."""
    parts = dict.fromkeys(fault.part for fault in faults if fault.drains)
    of_devices = {part.rpartition(": ")[2] for part in parts if part.startswith("device ") and ": " in part}
    return [part for part in parts if part not in of_devices]


def _shared(faults: Sequence[Fault]) -> list[SharedFault]:
    hosts = collections.defaultdict(list)
    for fault in faults:
        if not fault.drains and fault.kind != UNCLEAR:
            hosts[fault.part, fault.text.removeprefix(f"{fault.host}: ")].append(fault.host)
    return [SharedFault(fold(names), part, text) for (part, text), names in hosts.items()]


def judge_fleet(
    run: Run, setup: Setup, results: Mapping[str, CaseResult], scores: Sequence[ScoreEntry]
) -> FleetVerdict:
    """Check each host for failed cases, wrong results, low throughput, bad hardware and slow links."""
    by_host: dict[str, list[CaseResult]] = collections.defaultdict(list)
    for result in results.values():
        by_host[str(result.axes.host)].append(result)
    links, best = current_links(run.checks), best_links(run.checks)
    found, cases_not_run = judge_cases(run, setup, results)
    slow, worst = slow_cases(run, setup, results)
    health = judge_health(run, setup, results)
    found += [*wrong_results(run, setup.device), *slow]
    for platforms in run.platforms.values():
        found += hardware_faults(platforms, setup.device)
    found += [*health.faults, *device_link_faults(results), *slow_restores(setup, results)]
    known_bad = {fault.host for fault in found if fault.kind != UNCLEAR and fault.drains}
    if fabric := judge_fabric(run, known_bad):
        found += fabric.faults
    elif run.checks:
        is_faulty = {fault.host for fault in found if fault.kind != UNCLEAR}
        found += bad_links(list(by_host), links, best, is_faulty)

    faults, doubts = collections.defaultdict(list), collections.defaultdict(list)
    for fault in found:
        if fault.kind == UNCLEAR:
            doubts[fault.host].append(fault.text)
        else:
            faults[fault.host].append(fault)
    baselines = {str(entry.axes["host"]): entry for entry in reversed(scores)}
    # A lost record may have held any host's fault.
    lacks_records = run.unrepaired_records or (
        run.checks_due and (run.damaged_records or run.missing_records)
    )
    hosts = []
    for host, host_results in by_host.items():
        is_pending = lacks_records or any(result.status == Status.PENDING for result in host_results)
        healthy = "pending" if is_pending else UNCLEAR if doubts[host] else "ok"
        entry = baselines.get(host)
        hosts.append(
            HostVerdict(
                name=host,
                status=faults[host][0].kind if faults[host] else healthy,
                score=entry.score if entry else None,
                partial_score=entry.partial_score if entry else None,
                against_median=worst.get(host),
                link_bytes_per_second=best.get(host),
                faults=list(dict.fromkeys(fault.text for fault in faults[host])),
                doubts=doubts[host],
                look_at=_parts(faults[host]),
            )
        )
    bad_hosts = fold(host.name for host in hosts if host.faults)
    return FleetVerdict(hosts, bad_hosts, links, fabric, health, _shared(found), cases_not_run, found)
