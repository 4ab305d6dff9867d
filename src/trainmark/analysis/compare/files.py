"""Pairs the cases of workload files that are compared, and says what a reader must know of their ratio."""

import collections
from collections.abc import Iterator, Sequence

from trainmark.analysis.finding import Finding
from trainmark.analysis.results import CaseResult
from trainmark.analysis.script_checks import precision_that_ran
from trainmark.plan.cases import Case
from trainmark.plan.compared_files import why_not_compared
from trainmark.plan.options.script_options import STEPS
from trainmark.store.artifacts.observations import UNNAMED_UNITS
from trainmark.system.differences import Difference, between
from trainmark.worker.params import split_params

WORKLOAD = "workload"  # the axis of such a comparison


def file_pairs(cases: Sequence[Case]) -> Iterator[tuple[Case, Case]]:
    """Yield (baseline, other) for the cases of two files that agree on every axis that varies in both."""
    by_file = collections.defaultdict(list)
    for case in cases:
        by_file[case.workload, case.axes.host].append(case)
    for case in cases:
        if case.baseline_file not in (None, case.workload):
            for baseline in by_file[str(case.baseline_file), case.axes.host]:
                if all(baseline.varied.get(axis, value) == value for axis, value in case.varied.items()):
                    yield baseline, case
                    break


def _conditions(result: CaseResult) -> dict[str, str | None]:
    axes, weights = result.axes, result.evidence.get("parameters")
    return {
        **{name: str(value or "none") for name, value in vars(axes).items() if name != "params"},
        "micro_batch": str(
            result.evidence.get("applied", {}).get("micro_batch") or axes.micro_batch or "none"
        ),
        **{f"param {name}": value for name, value in split_params(axes.params).items()},
        "precision that ran": precision_that_ran(result.evidence),
        "threads": str(result.threads),
        "number of weights": f"{weights:,}" if weights else None,
    }


def file_differences(baseline: CaseResult, other: CaseResult) -> list[Difference]:
    """Return how the cases of two files differ in their settings and in the size of their models."""
    return between(_conditions(baseline), _conditions(other))


def _sentences(first: Case, baseline: Case, file: Case) -> Iterator[str]:
    if reason := why_not_compared(first, file):
        yield f"{file.workload} is not compared with {first.workload}: {reason}."
    if baseline is file:
        return
    both = f"{baseline.workload} and {file.workload}"
    if baseline.definition.digest == file.definition.digest:
        yield f"The files {both} have the same text, so their ratio may show only noise."
    elif file.definition.is_script or baseline.definition.is_script:
        if (unit := file.definition.unit) in (STEPS, *UNNAMED_UNITS):
            yield f"The ratio of {both} assumes that their {unit} are of the same size."
    elif file.definition.unit in UNNAMED_UNITS:
        yield (
            f"{both} both count {file.definition.unit}, and their ratio assumes that these are the same "
            "thing. Name it with `unit` in both classes."
        )


def findings(cases: Sequence[Case]) -> Iterator[Finding]:
    """Yield why a file is not compared with the first one, and what a ratio of two files assumes."""
    files = {case.workload: case for case in cases if case.baseline_file}
    for file in files.values():
        first, baseline = next(iter(files.values())), files.get(str(file.baseline_file), file)
        yield from (Finding("workload files", sentence) for sentence in _sentences(first, baseline, file))
