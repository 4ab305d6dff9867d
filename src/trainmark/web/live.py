"""The part of a run's page that updates while the run is in progress."""

import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.present.document import Table, Verbatim, count, number
from trainmark.present.html import charts, figures
from trainmark.present.html.blocks import Part, titled
from trainmark.present.html.figures import FROM_ZERO, PERCENT, Line
from trainmark.present.progress import time_left
from trainmark.store.artifacts.excerpts import log_tail
from trainmark.store.artifacts.live import Live, read_events
from trainmark.store.records import Invocation

_MAX_ROWS, _MAX_RATES = 60, 6


def sentence(live: Live, driver: Invocation | None) -> str:
    """Return a line with the trials done, the time left and the current activity."""
    if not live.total:
        # A driver notes its hosts before its first trial, and removes its progress after its last.
        return live.doing or ("Finishing" if driver and driver.hosts else "Starting")
    left = time_left((live.finish_at or 0.0) - time.time(), live.seconds_after)
    return f"{live.done:,} of {count(live.total, 'trial')} done, {left}. Now: {live.doing}"


def _case_rates(report: Report, cases: Sequence[CaseResult]) -> Table:
    labels = charts.labels(report.cases)
    rows = [
        [
            labels[case.id],
            f"{number(case.rate.value)} {case.unit}" if case.rate else case.status,
            f"{len(case.rounds)} of {report.rounds}",
            "; ".join(map(number, case.rates[-_MAX_RATES:])) if case.rate else case.reason,
        ]
        for case in cases
    ]
    return Table(["case", ">median", ">rounds", "latest rounds"], rows)


def _host_rates(report: Report, cases: Sequence[CaseResult]) -> Table:
    labels, rows = charts.labels(report.cases, without=["host"]), []
    for label, alike in itertools.groupby(
        sorted(cases, key=lambda case: labels[case.id]), lambda case: labels[case.id]
    ):
        hosts = list(alike)
        rates = sorted((case.rate.value, str(case.axes.host)) for case in hosts if case.rate)
        median = f"{number(statistics.median(rate for rate, _ in rates))} {hosts[0].unit}" if rates else "-"
        slowest = f"{rates[0][1]} at {number(rates[0][0])}" if rates else "-"
        rows.append([label, median, f"{len(rates):,} of {len(hosts):,}", slowest])
    return Table(["case", ">median host", ">hosts ok", "slowest host"], rows)


def rates_so_far(report: Report) -> list[Part]:
    """Return a table of the rates of the cases that have finished a trial."""
    cases = [case for case in report.cases if case.rounds]
    table = (_host_rates if report.fleet else _case_rates)(report, cases)
    more = len(table.rows) - _MAX_ROWS
    return titled(
        "Rates so far",
        [
            Table(table.header, table.rows[:_MAX_ROWS]),
            f"The report below has {count(more, 'more case')}." if more > 0 else None,
        ],
    )


def live_parts(run: Path, live: Live) -> list[Part]:
    """Return the live charts, and the phases and log of the current trial."""
    events, now = read_events(run, live.trial) if live.trial else [], time.time()

    def curve(event: str, x_field: str, field: str) -> list[Line]:
        return [
            Line(
                field,
                [
                    (record.get(x_field), record.get(field))
                    for record in events
                    if record.get("event") == event
                ],
            )
        ]

    devices = dict.fromkeys(name for sample in live.use for name in sample.devices)
    use = [
        Line(name[:12], [(sample.time - now, sample.devices.get(name)) for sample in live.use])
        for name in devices
    ]
    cores = [Line("cores", [(sample.time - now, sample.cores) for sample in live.use])]
    drawn = charts.several(
        [
            figures.lines("Accuracy so far", curve("checkpoint", "epochs", "accuracy"), "epochs", y=PERCENT),
            figures.lines("Loss so far", curve("checkpoint", "epochs", "loss"), "epochs"),
            figures.lines("Rate in this trial", curve("stretch", "seconds", "rate"), "seconds", y=FROM_ZERO),
            figures.lines("Use of the devices", use, "seconds from now", y={**PERCENT, "range": [0, 1.02]}),
            figures.lines("Cores in use", cores, "seconds from now", y=FROM_ZERO),
        ]
    )
    phases = [f"{record['phase']}".replace("meeting", "rendezvous") for record in events if "phase" in record]
    log = log_tail(run, run / live.trial / "rank0.log") if live.trial else ""
    return [
        *([drawn] if drawn.charts else []),
        *titled(
            "This trial's log",
            [Verbatim("\n".join(filter(None, [" > ".join(phases), log]))) if phases else None],
        ),
    ]
