"""Names cases by what differs between them."""

import collections
from collections.abc import Sequence

from trainmark.analysis.results import CaseResult
from trainmark.plan.axes import PARAM_PREFIX, param_axis
from trainmark.worker.params import split_params

_NAMED_AXES = ("cudnn", "link_rate", "recompute", "loader", "stack")  # whose values do not explain themselves


def describe_value(axis: str, value: object) -> str:
    """Format an axis value for a label, with the axis's name where the value alone is unclear."""
    text = str(value)
    if axis.startswith(PARAM_PREFIX):
        return f"{axis.removeprefix(PARAM_PREFIX)} {text}"
    if axis == "ranks":
        return "1 rank" if value == 1 else f"{value} ranks"
    if isinstance(value, bool):
        return f"{'' if value else 'no '}{axis.replace('_', ' ')}"
    return f"{axis.replace('_', ' ')} {text}" if not isinstance(value, str) or axis in _NAMED_AXES else text


def _values_by_axis(case: CaseResult) -> dict[str, object]:
    params = {param_axis(name): value for name, value in split_params(case.axes.params).items()}
    return {**case.axes.stated(), "params": None, **params}


def places(cases: Sequence[CaseResult], without: Sequence[str] = ()) -> dict[str, str]:
    """Return, by case id, the axis values that set each case apart from the others of its workload."""
    blocks, variants = collections.defaultdict(list), {}
    for case in cases:
        blocks[case.workload].append(case)
    for block in blocks.values():
        rows = [*map(_values_by_axis, block)]
        varied = [
            axis for axis in rows[0] if axis not in without and len({row.get(axis) for row in rows}) > 1
        ]
        for case, row in zip(block, rows, strict=True):
            variants[case.id] = ", ".join(
                describe_value(axis, row[axis]) for axis in varied if row.get(axis) is not None
            )
    return variants


def case_names(cases: Sequence[CaseResult], without: Sequence[str] = ()) -> dict[str, str]:
    """Return a name such as `resnet18 (bf16)` for each case, by its id.

    Cases that no shown value tells apart keep their ids, unless axes were left out on purpose.
    """
    variants = places(cases, without)
    found = {case.id: case.workload + f" ({variants[case.id]})" * bool(variants[case.id]) for case in cases}
    uses = collections.Counter(found.values())
    return {case: name if without or uses[name] == 1 else case for case, name in found.items()}
