"""The section of a report on input pipelines."""

from trainmark.analysis.report import Report
from trainmark.present.document import Document, Table, number, section
from trainmark.worker.protocol import STAGES


def input_sections(report: Report) -> Document:
    rows = [
        [
            *(case.id, f"{case.data_wait:.0%}", *(f"{own.stages[stage]:.0%}" for stage in STAGES)),
            *(own.decoder, number(own.bytes_per_second / 1e6), own.served_by or "not known"),
        ]
        for case in report.cases
        if (own := case.input)
    ]
    header = ["case", ">waited", *(f">{stage}" for stage in STAGES), "decoder", ">MB/s", "read from"]
    return section(
        "Input: the share of a step spent waiting, and of the pipeline's time by stage", Table(header, rows)
    )
