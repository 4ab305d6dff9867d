"""Groups the faults of a fleet by their cause, with those of the hardware first."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trainmark.analysis.acceptance import fabric_words
from trainmark.analysis.acceptance.faults import CaseFault, Fault
from trainmark.analysis.acceptance.health_checks import findings
from trainmark.analysis.acceptance.health_checks.findings import listed
from trainmark.analysis.expectation import LOW
from trainmark.plan.options.hostlist import fold
from trainmark.present.document import count

# A fault of the hardware or of a link often explains the failed and slow cases, so it comes before them.
_CAUSES = (
    fabric_words.WRONG_RESULT,
    *findings.KINDS,
    fabric_words.SLOW_SWITCH,
    fabric_words.SLOW_UPLINK,
    fabric_words.SLOW_LINK,
)
_SYMPTOMS = (LOW, "slow", fabric_words.STRAGGLER, fabric_words.UNTESTED)
_PLACES = {kind: place for place, kind in enumerate((*_CAUSES, None, *_SYMPTOMS))}


@dataclass(frozen=True)
class _Line:
    kind: str
    hosts: Iterable[str]
    text: str


def _place(kind: str) -> int:
    return _PLACES.get(kind, _PLACES[None])


def hardware_first(faults: Iterable[Fault]) -> list[Fault]:
    """Sort faults so that causes come before the failed cases, and those before the low rates."""
    return sorted(faults, key=lambda fault: _place(fault.kind))


def _each_of(subjects: Sequence[str]) -> str:
    return subjects[0] if len(subjects) == 1 else f"each of {listed([*subjects])}"


def _plain_lines(faults: Iterable[Fault]) -> Iterator[_Line]:
    """Yield a line for each finding, with all the parts of a host and all the hosts that have it."""
    subjects: dict[tuple[str, str, str, str], dict[str, None]] = collections.defaultdict(dict)
    for fault in faults:
        is_of_device = isinstance(fault, CaseFault) and fault.device is not None
        subject = fault.part.partition(" (" if is_of_device else ": ")[0]
        before, subject, after = fault.text.removeprefix(f"{fault.host}: ").partition(subject)
        subjects[fault.host, fault.kind, before, after][subject] = None
    hosts = collections.defaultdict(list)
    for (host, kind, before, after), named in subjects.items():
        hosts[kind, before + _each_of([*named]) + after].append(host)
    for (kind, text), names in hosts.items():
        yield _Line(kind, names, text)


def _failed_lines(faults: Iterable[CaseFault]) -> Iterator[_Line]:
    """Yield a line for each reason why cases are not ok."""
    workloads: dict[tuple[str, str, str], dict[str, None]] = collections.defaultdict(dict)
    for fault in faults:
        workloads[fault.host, fault.kind, fault.text][fault.workload] = None
    hosts = collections.defaultdict(list)
    for (host, kind, reason), named in workloads.items():
        hosts[kind, f"{kind} in {listed([*named])}: {reason}"].append(host)
    for (kind, text), names in hosts.items():
        yield _Line(kind, names, text)


def _slow_text(devices: Sequence[str], faults: Sequence[CaseFault]) -> str:
    ratios = sorted(fault.ratio or 0.0 for fault in faults)
    rate = " to ".join(dict.fromkeys(f"{ratios[end]:.0%}" for end in (0, -1))) + " of the usual rate"
    where = f" on {_each_of(devices)}" if devices else ""
    workloads = list(dict.fromkeys(fault.workload for fault in faults))
    if len(workloads) == 1:
        return f"{workloads[0]}{where} runs at {rate}"
    return f"{count(len(workloads), 'workload')}{where} run at {rate}: {', '.join(workloads)}"


def _slow_lines(faults: Sequence[CaseFault]) -> Iterator[_Line]:
    """Yield a line for each slow device or host, with all the workloads in which it is slow.

    A slow device lowers its host's rate too, which is then no fault of its own.
    """
    explained = {fault.case for fault in faults if fault.device is not None}
    by_part = collections.defaultdict(list)
    for fault in faults:
        if fault.device is not None or fault.case not in explained:
            device, _, cause = fault.part.rpartition(": ")
            by_part[fault.host, fault.kind, cause, device].append(fault)
    by_host: dict[tuple[str, str, str, bool, frozenset[str]], dict[str, list[CaseFault]]] = {}
    for (host, kind, cause, device), found in by_part.items():
        workloads = frozenset(fault.workload for fault in found)
        by_host.setdefault((host, kind, cause, bool(device), workloads), {})[device] = found
    alike: dict[tuple[str, tuple[str, ...], frozenset[str]], list[CaseFault]] = collections.defaultdict(list)
    for (_, kind, _, _, workloads), by_device in by_host.items():
        for found in by_device.values():
            alike[kind, tuple(filter(None, by_device)), workloads] += found
    for (kind, devices, _), found in alike.items():
        yield _Line(kind, {fault.host for fault in found}, _slow_text(devices, found))


def lines_by_cause(faults: Iterable[Fault]) -> list[str]:
    """Return a line for each cause, which starts with the hosts that have it. No fault is left out."""
    plain: list[Fault] = []
    failed: list[CaseFault] = []
    slow: list[CaseFault] = []
    for fault in faults:
        if isinstance(fault, CaseFault) and fault.ratio is not None:
            slow.append(fault)
        elif isinstance(fault, CaseFault) and fault.has_failed:
            failed.append(fault)
        else:
            plain.append(fault)
    lines = [*_plain_lines(plain), *_failed_lines(failed), *_slow_lines(slow)]
    return [f"{fold(line.hosts)}: {line.text}" for line in sorted(lines, key=lambda line: _place(line.kind))]


def parts_by_cause(parts: Sequence[str], faults: Iterable[Fault]) -> list[str]:
    """Order the parts that a host's faults point to, and name the logs of its failed cases together."""
    ordered = {fault.part: fault for fault in hardware_first(faults) if fault.part in parts}
    failed = {
        part: fault.workload
        for part, fault in ordered.items()
        if isinstance(fault, CaseFault) and fault.has_failed
    }
    logs = f"the log{'s' * (len(failed) > 1)} of {', '.join(failed.values())}"
    return list(dict.fromkeys(logs if part in failed else part for part in ordered))
