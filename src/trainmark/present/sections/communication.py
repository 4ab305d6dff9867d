"""The sections of a run report on where a step's time goes: input and gradient exchange."""

from trainmark.analysis.finding import CANNOT_TELL
from trainmark.analysis.metrics.communication import MAX_WAITING, Communication
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import Estimate
from trainmark.present.document import Document, Items, Table, names, number
from trainmark.present.html import charts
from trainmark.present.sections.section import Section
from trainmark.worker.protocol import MEGABYTE, STAGES

COMMUNICATION_COLUMNS = ("bytes_per_step", "link_bits_per_second", "wait_seconds", "share_of_bound", "limit")
_NEAR_THE_BOUND = 0.85
_LIMITS = {
    "network": "The network is the limit: sending takes longer than computing.",
    "both": "The network and the processors are both at their limit: sending takes as long as computing.",
    "compute": "The network is not the limit: computing outlasts sending, and the step hardly waits.",
    "waiting": f"The ranks wait for over {MAX_WAITING:.0%} of a step, and the link's bandwidth is not shown "
    "to be the cause. Latency, the processor time of the exchange and uneven ranks all add to waiting.",
}


def communication_cells(case: CaseResult) -> list[object]:
    """Return a case's values for the CSV columns in COMMUNICATION_COLUMNS."""
    values = (getattr(case.communication, name, None) for name in COMMUNICATION_COLUMNS)
    return [value.value if isinstance(value, Estimate) else value for value in values]


def _milliseconds(seconds: Estimate | None) -> str:
    return number(seconds.value * 1000) if seconds else "-"


def _row(case: CaseResult, communication: Communication) -> list[str]:
    share = communication.share_of_bound
    return [
        case.id,
        number(communication.bytes_per_step / MEGABYTE),
        number(communication.link_bits_per_second.value / 1e6),
        *map(
            _milliseconds,
            (
                communication.step_seconds,
                communication.compute_seconds,
                communication.sending_seconds,
                communication.wait_seconds,
            ),
        ),
        f"{share.value:.0%}" if share else "-",
        f"{share.low:.0%} to {share.high:.0%}" if share and share.low is not None else "-",
    ]


def _sentence(communication: Communication) -> str:
    if not communication.sending_seconds:
        return (
            "Whether the network is the limit is not known for a layout. "
            "The link's rate is that of an all-reduce over all ranks."
        )
    if not (share := communication.share_of_bound):
        return "Whether the network is the limit is not known: no step could be timed without the exchange."
    if not communication.limit:
        return f"{CANNOT_TELL} whether the network is the limit."
    if communication.limit in ("network", "both") and share.high is not None and share.high < _NEAR_THE_BOUND:
        return f"{_LIMITS[communication.limit]} Much of the exchange is not hidden behind computing."
    return _LIMITS[communication.limit]


def _communication(report: Report) -> Document:
    cases = [(case, case.communication) for case in report.cases if case.communication]
    header = ["case", ">MB sent", ">link Mbit/s", ">step ms", ">compute ms", ">send ms", ">wait ms"]
    table = Table([*header, ">share of ideal rate", "95% interval"], [_row(*pair) for pair in cases])
    case_ids: dict[str, list[str]] = {}
    for case, communication in cases:
        if communication.bytes_per_step:
            case_ids.setdefault(_sentence(communication), []).append(case.id)
        if tables := communication.tables_by_rows:
            sentence = (
                f"Of {names(list(tables))}, a step sent only the rows looked up, unless that was most rows."
            )
            case_ids.setdefault(sentence, []).append(case.id)
    lines = [f"{sentence} ({names(ids)})" for sentence, ids in case_ids.items()]
    if any(communication.share_of_bound for _, communication in cases):
        lines.append("At the ideal rate, a step takes only the longer of computing and sending.")
    return [table, Items(lines)]


def _input(report: Report) -> Document:
    rows = [
        [
            case.id,
            f"{case.data_wait:.0%}",
            *(f"{pipeline.stages[stage]:.0%}" for stage in STAGES),
            pipeline.decoder,
            number(pipeline.bytes_per_second / 1e6),
            pipeline.served_by or "not known",
        ]
        for case in report.cases
        if (pipeline := case.input)
    ]
    header = ["case", ">waited", *(f">{stage}" for stage in STAGES), "decoder", ">MB/s", "read from"]
    return [Table(header, rows)]


SECTIONS = (
    Section("Where a step's time goes", chart=lambda report: charts.step_time(report.cases)),
    Section("Input: the share of a step spent waiting, and of the pipeline's time by stage", _input),
    Section("Communication, for each rank and step", _communication),
    Section(
        "Strategies against link rate",
        chart=lambda report: charts.strategies(report.cases),
        caption=charts.DOTS_CAPTION,
    ),
)
