"""Which data sets the cases of a workload read."""

from collections.abc import Mapping, Sequence

from trainmark.errors import UserError
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.types import GENERATED, SYNTHETIC
from trainmark.plan.selection import Selected
from trainmark.worker.protocol import Source


def data_of(workload: Selected, plan: Plan, sources: Mapping[str, Source]) -> list[str]:
    """Return a workload's values on the axis `data`."""
    reads, suite_data = workload.definition.reads, workload.entry.data
    readable = [data.name for data in plan.data if data.path and sources[data.name].serves(reads)]
    if readable or (reads and not any(data.path for data in plan.data)):
        named = {*readable, GENERATED, *([SYNTHETIC] if workload.definition.has_model else [])}
        readable = [data.name for data in plan.data if data.name in named]
    if (
        suite_data
        and suite_data.path
        and not readable
        and not sources[suite_data.name].serves(workload.definition.reads)
    ):
        raise UserError(
            f"The suite gives {workload.name} the data {suite_data.name}, which it cannot read. Remove that."
        )
    return readable or [suite_data.name if suite_data else GENERATED]


def source_of(name: str, names: Sequence[str], workload: Selected) -> str | None:
    """Return the name of the data set that a case opens, or None.

    Synthetic input is a few batches of the first other data, so that the model is the same.
    """
    if name == SYNTHETIC:
        others = (*names, workload.entry.data.name if workload.entry.data else GENERATED, GENERATED)
        name = next(other for other in others if other != SYNTHETIC)
    return name if name != GENERATED or workload.definition.generates else None
