"""The section of a run report on large language models and other cases that have a layout."""

from collections.abc import Sequence

from trainmark.analysis.metrics.layouts import LayoutResult
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.present.document import Document, Items, Table, names, number, span
from trainmark.present.sections.hardware import mfu_of, table_of_known
from trainmark.present.sections.section import Section
from trainmark.worker.llm.layout import PARALLELISMS
from trainmark.worker.protocol import MEGABYTE

_Cases = Sequence[tuple[CaseResult, LayoutResult]]


def _gib(size: int | None) -> str:
    return number(size / 2**30) if size else "-"


def _layouts_table(cases: _Cases) -> Table:
    rows = [
        [
            case.id,
            f"{layout.parameters:,}" if layout.parameters else "-",
            *map(str, (layout.replicas, case.axes.shard, case.axes.tp, case.axes.pp, case.axes.ep)),
            f"{layout.global_batch:,}",
            case.axes.recompute or "-",
            f"{layout.schedule}, {layout.micro_batches} micro-batches" if layout.schedule else "-",
        ]
        for case, layout in cases
    ]
    degrees = [">replicas", ">shard", ">tp", ">pp", ">ep"]
    return table_of_known(["case", ">parameters", *degrees, ">global batch", "recompute", "pipeline"], rows)


def _rates_table(cases: _Cases, is_cpu: bool) -> Table:
    rows = []
    for case, layout in cases:
        if rate := layout.rate_per_device:
            mfu, peak = mfu_of(case), case.efficiency.peak_memory_bytes if case.efficiency else None
            rows.append(
                [
                    case.id,
                    number(rate.value),
                    case.unit,
                    span(rate.low, rate.high),
                    "-" if mfu is None else f"{mfu:.1%}",
                    _gib(peak),
                    _gib(None if is_cpu else layout.estimated_memory_bytes),  # a CPU's peak is not of tensors
                    f"{layout.routing_imbalance:.3f}" if layout.routing_imbalance else "-",
                ]
            )
    header = ["case", f">for each {'rank' if is_cpu else 'device'}", "unit", "95% interval", ">MFU"]
    return table_of_known([*header, ">peak GiB", ">estimated GiB", ">routing imbalance"], rows)


def _bytes_table(cases: _Cases) -> Table:
    rows = [
        [case.id, *(f"{sent[kind] / MEGABYTE:,.2f}" if sent[kind] else "-" for kind in PARALLELISMS)]
        for case, layout in cases
        if any((sent := layout.bytes_by_parallelism).values())
    ]
    return table_of_known(["case", *(f">{kind} MB" for kind in PARALLELISMS)], rows)


def _notes(cases: _Cases) -> Items:
    by_choice: dict[str, list[str]] = {}
    for case, layout in cases:
        if layout.chosen:
            by_choice.setdefault(", ".join(layout.chosen).replace("_", "-"), []).append(case.id)
    lines = [
        f"trainmark chose {chosen}" + (f" for {names(ids)}." if len(ids) < len(cases) else ".")
        for chosen, ids in by_choice.items()
    ]
    if any(any(layout.bytes_by_parallelism.values()) for _, layout in cases):
        lines.append(
            "The megabytes are what a rank sends in a step for each kind of parallelism, on average."
        )
    if any(layout.routing_imbalance for _, layout in cases):
        lines.append(
            "The routing imbalance is the busiest expert's tokens over the mean. Routing is fixed by "
            "position and seed, so a router that is being trained may be less even."
        )
    return Items(lines)


def _layouts(report: Report) -> Document:
    cases = [(case, case.layout) for case in report.cases if case.layout]
    return [
        _layouts_table(cases),
        _rates_table(cases, report.device == "cpu"),
        _bytes_table(cases),
        _notes(cases),
    ]


SECTIONS = (Section("Layouts", _layouts, in_brief=True),)
