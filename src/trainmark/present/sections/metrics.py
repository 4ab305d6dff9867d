"""Shows the metrics that have no section of their own."""

from trainmark.analysis.metrics.registry import RATE, Metric, named_metric
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.present.document import Table, marked, number, span
from trainmark.store.artifacts.observations import NCCL_TESTS


def metric_sentence(metric: Metric) -> str:
    """Name the metric of a comparison or a history, and its direction."""
    return f"The metric is {metric.name}, for which {metric.better} is better."


def _is_shown_elsewhere(case: CaseResult, metric: Metric) -> bool:
    if not case.is_unverified or metric is RATE:
        return metric.has_section
    return metric.has_section and any(observation.tool == NCCL_TESTS for observation in case.observations)


def metrics_table(report: Report) -> Table:
    """Return a row for each case and each of its metrics that no other section shows."""
    rows = [
        [
            case.id,
            marked(name, not case.is_unverified),
            number(estimate.value),
            estimate.unit,
            span(estimate.low, estimate.high),
            estimate.better,
        ]
        for case in report.cases
        for name, estimate in case.metrics.items()
        if not _is_shown_elsewhere(case, named_metric(name, estimate.better))
    ]
    return Table(["case", "metric", ">value", "unit", "95% interval", "better"], rows)
