"""Finds the hosts whose cases failed, ran slower than on the other hosts, or ran below the healthy range."""

import collections
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trainmark.analysis.acceptance.faults import UNCLEAR, CaseFault, Fault, NotChecked
from trainmark.analysis.acceptance.slowness import slow_members
from trainmark.analysis.expectation import LOW
from trainmark.analysis.results import CaseResult
from trainmark.plan.cases import Case
from trainmark.plan.order import across_hosts
from trainmark.store.records import Run, Setup
from trainmark.worker.status import Status

SLOW_SHARE = 0.1
SLOW_SHARE_OF_FEW_ROUNDS = 0.25
# Sound devices share a PCIe switch unevenly, and sound hosts a file server.
SLOW_SHARE_OF_SHARED_PARTS = 0.4
_FEW_ROUNDS = 3
_SHARED_PARTS = {"transfer": "PCIe link", "readback": "PCIe link", "checkpoint": "path to the storage"}
_PARTS = {**_SHARED_PARTS, "membw": "memory"}


def _part(case: Case, result: CaseResult, number: int | None = None) -> str:
    """Name what limits a case's rate, on the whole host or on the device with this number."""
    uses_links = case.definition.joins_ranks or case.definition.spans_devices
    part = _PARTS.get(case.workload, "links between devices" if uses_links else "clocks, power and cooling")
    return part if number is None else f"device {number} ({result.devices[number]}): {part}"


def _slow(
    run: Run, cases: Sequence[Case], results: Mapping[str, CaseResult], worst: dict[str, float], claims: int
) -> Iterator[Fault]:
    """Yield the hosts and devices that are slow in one case, and update each host's ratio in `worst`.

    `cases` are that case on every host. The whole run judges `claims` rates of hosts and devices.
    """
    rated = [(str(case.axes.host), case, results[case.id]) for case in cases if results[case.id].rate]
    if not rated:
        return
    has_few_rounds = min(len(result.rates) for _, _, result in rated) < _FEW_ROUNDS
    share = SLOW_SHARE_OF_FEW_ROUNDS if has_few_rounds else SLOW_SHARE
    if is_shared := run.manifest.suite.accepts and cases[0].workload in _SHARED_PARTS:
        share = SLOW_SHARE_OF_SHARED_PARTS
    hosts: list[tuple[CaseResult, int | None, list[float]]] = [
        (result, None, result.rates) for _, _, result in rated
    ]
    devices: list[tuple[CaseResult, int | None, list[float]]] = [
        (result, number, [round_result.copy_rates[number] for round_result in result.rounds])
        for _, _, result in rated
        for number in range(len(result.rounds[0].copy_rates))
    ]
    groups = [hosts, devices]
    if is_shared:  # the slots of a sound server can differ, so each is compared with itself on other hosts
        slots = dict.fromkeys(number for _, number, _ in devices)
        groups = [hosts, *([device for device in devices if device[1] == slot] for slot in slots)]
    found = []
    for members in (group for group in groups if len(group) > 1):
        usual, slow = slow_members([rates for _, _, rates in members], share, claims)
        for index, (result, number, rates) in enumerate(members):
            host, ratio = str(result.axes.host), statistics.median(rates) / usual
            if members is hosts:
                worst[host] = min(worst.get(host, ratio), ratio)
            if index in slow:
                found.append((result, number, ratio, "slow" if slow[index] else UNCLEAR))
    slow_devices = collections.Counter(result.id for result, number, _, _ in found if number is not None)
    for result, number, ratio, kind in found:
        where = "" if number is None else f" on device {number} ({result.devices[number]})"
        is_whole_host = slow_devices[result.id] == len(result.copy_rates)
        part = _part(cases[0], result, None if is_whole_host else number)
        yield CaseFault(
            str(result.axes.host),
            kind,
            part,
            f"{result.workload}{where} runs at {ratio:.0%} of the usual rate",
            case=result.id,
            workload=result.workload,
            device=number,
            ratio=ratio,
        )


def slow_cases(
    run: Run, setup: Setup, results: Mapping[str, CaseResult]
) -> tuple[list[Fault], dict[str, float]]:
    """Return the slow hosts and devices, and each host's lowest rate over the usual one."""
    worst: dict[str, float] = {}
    claims = sum(1 + (case.axes.copies if case.axes.copies > 1 else 0) for case in setup.cases)
    faults = [
        fault for cases in across_hosts(setup.cases) for fault in _slow(run, cases, results, worst, claims)
    ]
    return faults, worst


def _shared_if_common(faults: Sequence[Fault], hosts: int) -> Iterator[Fault]:
    """What most hosts get wrong in one case has a common cause, which draining them does not remove."""
    counts = collections.Counter((fault.kind, fault.part) for fault in faults)
    for fault in faults:
        yield replace(fault, drains=counts[fault.kind, fault.part] <= max(1, hosts / 2))


def _low(case: Case, result: CaseResult) -> Iterator[Fault]:
    if not (expected := result.expectation) or expected.verdict != LOW:
        return
    text = f"{result.workload} is below the healthy range, {expected.describe_range(result.unit)}"
    is_whole_host = len(expected.low_copies) == len(result.copy_rates)
    for number in [None] if is_whole_host else expected.low_copies:
        where = "" if number is None else f"on device {number}, "
        yield CaseFault(
            str(result.axes.host),
            LOW,
            _part(case, result, number),
            where + text,
            case=result.id,
            workload=result.workload,
            device=number,
        )


def _failed(result: CaseResult) -> Fault:
    return CaseFault(
        str(result.axes.host),
        result.status,
        f"the log of {result.workload}",
        str(result.reason),
        case=result.id,
        workload=result.workload,
        has_failed=True,
    )


def judge_cases(
    run: Run, setup: Setup, results: Mapping[str, CaseResult]
) -> tuple[list[Fault], list[NotChecked]]:
    """Return the faults that cases show without a comparison of hosts, and the cases that no host can run.

    Only a suite that accepts a cluster excuses such a case, and counts a low rate as a fault.
    """
    faults: list[Fault] = []
    not_checked = []
    for cases in across_hosts(setup.cases):
        across = [results[case.id] for case in cases]
        if run.manifest.suite.accepts and all(result.status == Status.UNSUPPORTED for result in across):
            not_checked.append(NotChecked(cases[0].workload, str(across[0].reason)))
            continue
        found = [_failed(result) for result in across if result.status not in (Status.OK, Status.PENDING)]
        found += (
            fault for result in across if run.manifest.suite.accepts for fault in _low(cases[0], result)
        )
        faults += _shared_if_common(found, len(across))
    return faults, not_checked
