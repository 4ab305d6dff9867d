"""Decides which of the workload files that a plan names are compared with each other."""

from collections.abc import Sequence
from dataclasses import replace

from trainmark.plan.cases import Case
from trainmark.plan.catalog import Definition
from trainmark.plan.options.plan import Plan
from trainmark.plan.scripts import is_given
from trainmark.worker.protocol import is_file_name


def why_not_compared(first: Case, second: Case) -> str | None:
    """Return why the rates of two workloads have no ratio, or None if they have one."""
    if first.definition.is_inference != second.definition.is_inference:
        inference, training = (first, second) if first.definition.is_inference else (second, first)
        return f"{training.workload} trains, and {inference.workload} does not"
    if first.definition.unit != second.definition.unit:
        has_script = first.definition.is_script or second.definition.is_script
        fix = "name one unit in --items-per-step" if has_script else "give both classes one `unit`"
        return (
            f"{first.workload} counts {first.definition.unit}, and {second.workload} counts "
            f"{second.definition.unit}. If these are the same thing, {fix}"
        )
    return None


def _is_named_file(definition: Definition, plan: Plan) -> bool:
    if definition.is_script:
        return is_given(definition, plan)
    return is_file_name(definition.definition) and definition.definition in plan.workloads


def with_baseline_files(cases: list[Case], plan: Plan) -> list[Case]:
    """Return the cases, with each named file's baseline: the first file that it can be compared with."""
    files: Sequence[Case] = [
        *{case.workload: case for case in cases if _is_named_file(case.definition, plan)}.values()
    ]
    if len(files) < 2 or plan.twins:
        return cases
    baselines = {
        file.workload: next(first.workload for first in files if not why_not_compared(first, file))
        for file in files
    }
    return [replace(case, baseline_file=baselines.get(case.workload)) for case in cases]
