"""The metrics that a suite reads from a command's output, beside its rate."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from trainmark.plan.files import validation
from trainmark.plan.files.output_patterns import Figure, Take
from trainmark.plan.files.references import RATE_NAME, Better, metric_name
from trainmark.plan.options.types import Line


class CommandMetric(validation.TomlTable):
    """How to find one figure in a command's output, and how to judge it."""

    pattern: Figure
    unit: Line
    better: Better
    take: Take = "median"


def _by_name(given: Any) -> Any:
    if not isinstance(given, dict):
        raise ValueError("write a table for each metric, such as [workloads.NAME.metrics.latency].")
    tables = {}
    for key, table in given.items():
        name = metric_name(key)
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", name):
            raise validation.KeyNameError(
                key, "a metric's name starts with a letter, and has letters, digits and _."
            )
        if name == RATE_NAME:
            raise validation.KeyNameError(
                key, "`rate` is the command's own key. Give the metric another name."
            )
        if name in tables:
            raise validation.KeyNameError(key, f"'{key}' is given twice. Remove one.")
        tables[name] = table
    return tables


CommandMetrics = Annotated[dict[str, CommandMetric], BeforeValidator(_by_name)]
