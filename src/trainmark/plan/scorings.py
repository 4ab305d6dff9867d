"""Which cases make up each score."""

import itertools
from collections.abc import Sequence

from trainmark.plan.cases import Case, Scoring, Value
from trainmark.plan.catalog import IMPORTED
from trainmark.plan.options.plan import Plan


def _of_imported(cases: Sequence[Case]) -> list[Scoring]:
    """Return a scoring for each device model that has exactly one case of each workload."""
    by_device: dict[str, list[Case]] = {}
    for case in cases:
        by_device.setdefault(case.axes.device_model or "unknown", []).append(case)
    return [
        Scoring({"device_model": name} if len(by_device) > 1 else {}, [case.id for case in device_cases])
        for name, device_cases in by_device.items()
        if len({case.workload for case in device_cases}) == len(device_cases)
    ]


def scorings(plan: Plan, cases: Sequence[Case]) -> list[Scoring]:
    """Return the cases of each score: one score for each host and each combination of varied axes."""
    inference = sorted({case.workload for case in cases if case.definition.is_inference})
    return [Scoring(scoring.axes, scoring.cases, inference) for scoring in _of_all_hosts(plan, cases)]


def _of_all_hosts(plan: Plan, cases: Sequence[Case]) -> list[Scoring]:
    if any(case.origin == IMPORTED for case in cases):
        return _of_imported([case for case in cases if case.weight])
    by_host: dict[str | None, list[Case]] = {}
    for case in cases:
        by_host.setdefault(case.axes.host, []).append(case)
    return [
        Scoring({**scoring.axes, "host": host}, scoring.cases) if host else scoring
        for host, host_cases in by_host.items()
        for scoring in _scorings(plan, host_cases)
    ]


def _scorings(plan: Plan, cases: Sequence[Case]) -> list[Scoring]:
    """Return the scorings of one host's cases.

    A workload to which an axis does not apply, as precision does not to `loader`, counts in every score.
    """
    axes = plan.varied_axes()
    blocks: dict[str, dict[tuple[Value | None, ...], list[Case]]] = {}
    for case in cases:
        if case.weight:
            place = tuple(case.varied.get(axis) for axis in axes)
            blocks.setdefault(case.workload, {}).setdefault(place, []).append(case)
    reached = {
        name: [{place[n] for place in block} for n in range(len(axes))] for name, block in blocks.items()
    }
    taken = {axis for case in cases for axis in case.varied}
    found: dict[tuple[str, ...], Scoring] = {}
    for combination in itertools.product(*axes.values()):
        ids = []
        for name, block in blocks.items():
            choices = zip(combination, reached[name], next(iter(block)), strict=True)
            ids += [
                case.id
                for case in block[
                    tuple(value if value in available else baseline for value, available, baseline in choices)
                ]
            ]
        label = {axis: value for axis, value in zip(axes, combination, strict=True) if axis in taken}
        found.setdefault(tuple(ids), Scoring(label, ids))
    return [scoring for scoring in found.values() if scoring.cases]
