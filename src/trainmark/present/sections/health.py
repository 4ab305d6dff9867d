"""The section of a run report on the hosts' health. Its faults are listed with the hosts' other faults."""

from trainmark.analysis.acceptance.faults import UNCLEAR
from trainmark.analysis.acceptance.health import HealthVerdict
from trainmark.analysis.acceptance.health_checks.findings import DIFFERS, listed
from trainmark.analysis.acceptance.node_health import FleetVerdict
from trainmark.analysis.report import Report
from trainmark.plan.options.hostlist import fold
from trainmark.present.document import Items, count
from trainmark.present.sections.section import Blocks, Section


def _summary(fleet: FleetVerdict) -> str:
    health = fleet.health
    amounts = ((health.gpus, "GPU"), (health.nvlinks, "active NVLink"), (health.ports, "active RDMA port"))
    parts = [count(amount, noun) for amount, noun in amounts if amount]
    if health.gpus and health.gpu_driver:
        parts[0] += f" (driver {health.gpu_driver})"
    read = f"Read {listed(parts)}. " if parts else ""
    if bad := {fault.host for fault in health.faults if fault.kind != UNCLEAR}:
        read += f"The checks of health found faults on {fold(bad)}. "
    if surveyed := {fault.host for fault in fleet.faults if fault.kind == DIFFERS} - bad:
        read += f"The survey of the hardware found faults on {fold(surveyed)}."
    if bad or surveyed:
        return read.strip()
    if parts:
        return f"{read}No fault was found{' in what could be checked' if health.not_checked else ''}."
    return (
        "" if health.not_checked else "The run has no GPU and no active RDMA port whose health could be read."
    )


def _not_checked(health: HealthVerdict) -> list[str]:
    return [
        f"Not checked{f' on {entry.hosts}' if entry.hosts else ''}: {entry.what}, as {entry.reason}."
        for entry in health.not_checked
    ]


def _health(report: Report) -> Blocks:
    if not report.fleet:
        return []
    health = report.fleet.health
    notes = [f"No fault, but on {note.hosts} {note.text}." for note in health.notes]
    unchecked = [] if report.acceptance else _not_checked(health)  # an acceptance lists them with its others
    return [_summary(report.fleet), Items([*unchecked, *notes])]


SECTIONS = (Section("Health", _health, runs="each_host", in_brief=lambda report: not report.acceptance),)
