"""Checks that two separate runs can be compared, and matches their cases."""

import dataclasses
from collections.abc import Iterator, Sequence

from trainmark.analysis.results import CaseResult
from trainmark.errors import UserError
from trainmark.plan.cases import UNSTATED, Axes
from trainmark.store.artifacts.observations import NCCL_TESTS
from trainmark.store.records import Run, Setup
from trainmark.worker.status import Origin


def require_comparable(baseline: Run, other: Run) -> tuple[Setup, Setup]:
    """Return both runs' setups, or raise UserError if the runs cannot be compared."""
    first, second = baseline.manifest, other.manifest
    if not (first.setup and second.setup):
        raise UserError(f"{(other if first.setup else baseline).path} has no results yet. Resume it first.")
    if first.setup.is_imported or second.setup.is_imported:
        return first.setup, second.setup
    if first.setup.size != second.setup.size:
        raise UserError(
            f"The runs are of different sizes, {first.setup.size} and {second.setup.size}, which are "
            "different models. Repeat one with the other's --size."
        )
    suites = [f"{manifest.suite.name} version {manifest.suite.version}" for manifest in (first, second)]
    if suites[0] != suites[1]:
        raise UserError(
            f"The runs are of different suites, {' and '.join(suites)}. Repeat one with the other's."
        )
    entries = [
        {
            name: (
                entry.weight,
                entry.batch,
                entry.precision,
                entry.accelerator_precision,
                entry.accelerator_tuning,
                entry.sweep,
                entry.param,
            )
            for name, entry in manifest.suite.workloads.items()
        }
        for manifest in (first, second)
    ]
    if entries[0] != entries[1]:
        raise UserError(
            f"Both runs say {suites[0]}, but its workloads were edited between them. "
            "Repeat one with the other's suite file."
        )
    return first.setup, second.setup


def _as_asked(axes: Axes) -> Axes:
    return dataclasses.replace(
        axes, copies=1, micro_batch=None, batch=0 if axes.largest_batch else axes.batch
    )


def _left_to_planner(sides: Sequence[Sequence[CaseResult]]) -> set[str]:
    """Return the axes of a layout that were chosen in one run, and that the user varied in neither."""
    chosen, varied = set[str](), set[str]()
    for side in sides:
        own = {name for case in side if case.layout for name in case.layout.chosen}
        chosen |= own
        varied |= {
            name for name in vars(UNSTATED) if len({getattr(case.axes, name) for case in side}) > 1
        } - own
    return chosen - varied


def _keys(left: Sequence[CaseResult], right: Sequence[CaseResult]) -> list[dict[object, CaseResult]]:
    """Index each side's cases by the axes on which they are matched.

    A log states few axes. If any case is imported, only the axes that vary within a run are used.
    """
    sides = [[vars(_as_asked(case.axes)) for case in side] for side in (left, right)]
    is_imported = any(case.origin == Origin.IMPORTED for case in (*left, *right))
    ignored = _left_to_planner((left, right))
    axes = [
        name
        for name in vars(UNSTATED)
        if name not in ignored
        and (not is_imported or any(len({row[name] for row in side}) > 1 for side in sides))
    ]
    keyed: list[dict[object, CaseResult]] = [{}, {}]
    for found, cases, rows in zip(keyed, (left, right), sides, strict=True):
        for case, row in zip(cases, rows, strict=True):
            key = tuple(row[name] for name in axes)
            found[case.id if key in found else key] = case
    return keyed


def _is_same_work(first: CaseResult, second: CaseResult) -> bool:
    """Return False for a log and a case at another load on a server, or with another size of message."""
    cases = (first, second)
    if all(case.origin != Origin.IMPORTED for case in cases) or not (first.rate and second.rate):
        return True
    logged = [case.observations[0] if case.observations else case.axes for case in cases]
    if logged[0].setting != logged[1].setting:
        return False
    if any(facts.tool == NCCL_TESTS for facts in logged):
        return logged[0].batch == logged[1].batch and not any(
            case.sweep and case.sweep.stopped_by for case in cases
        )
    return True


def match_cases(
    baseline: Sequence[CaseResult], other: Sequence[CaseResult]
) -> Iterator[tuple[CaseResult | None, CaseResult | None]]:
    """Yield pairs of matching cases, with None for a case that one run lacks.

    Cases match by their axes, ignoring the number of copies and what the planner chose of a layout. A
    workload with just one case in each run matches, unless a log shows that they are other work.
    """
    for workload in dict.fromkeys(case.workload for case in (*baseline, *other)):
        left, right = _keys(
            *([case for case in cases if case.workload == workload] for cases in (baseline, other))
        )
        if len(left) == len(right) == 1:
            right = {next(iter(left)): right.popitem()[1]}
        for axes in {**left, **right}:
            first, second = left.get(axes), right.get(axes)
            is_other_work = first and second and not _is_same_work(first, second)
            yield from [(first, None), (None, second)] if is_other_work else [(first, second)]
