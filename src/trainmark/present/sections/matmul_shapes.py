"""The section of a run report on the shapes that `matmul` searched."""

import statistics

from trainmark.analysis.report import Report
from trainmark.present.document import Table, number, span
from trainmark.present.sections.probes import on_hosts
from trainmark.present.sections.section import Blocks, Section


def _shapes(report: Report) -> Blocks:
    rows = []
    for name, group in on_hosts([case for case in report.cases if case.shapes]).items():
        trials = sum(len(case.rates) for case in group)
        for on_each_host in zip(*(case.shapes for case in group), strict=True):
            shape, chosen = on_each_host[0], sum(tried.chosen_rounds for tried in on_each_host)
            if chosen or not report.fleet:
                rows.append(
                    [
                        name,
                        f"{shape.rows} x {shape.inner} x {shape.columns}",
                        number(statistics.median(tried.rate.value for tried in on_each_host)),
                        span(shape.rate.low, shape.rate.high) if len(group) == 1 else "-",
                        f"{chosen:,} of {trials:,}" if chosen else "",
                    ]
                )
    header = ["case", "rows x inner x columns", ">GFLOP/s in the search", "95% interval", ">chosen in trials"]
    return [Table(header, rows)]


SECTIONS = (Section("Shapes of matmul", _shapes, runs="all", in_brief=True),)
