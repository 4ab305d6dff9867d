"""What a run report shows of imported logs and external commands."""

from collections.abc import Sequence

from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.present.document import Table, caveats, count, number
from trainmark.present.html import charts
from trainmark.present.sections.section import Section
from trainmark.store.artifacts.observations import NCCL_TESTS, Observation
from trainmark.worker.status import Status


def about_imported(report: Report) -> str:
    """Say in a sentence what was imported, and that it is unverified."""
    observations = [observation for case in report.cases for observation in case.observations]
    files, tools = (
        {
            source
            for observation in observations
            for source in (observation.source, *observation.copy_sources)
        },
        dict.fromkeys(observation.tool for observation in observations),
    )
    return (
        f"Unverified: {count(len(observations), 'result')} imported from {count(len(files), 'file')} "
        f"({', '.join(tools)}), dated {report.created.replace('T', ' ')}. Device: {report.device_model}."
    )


def status_of(case: CaseResult) -> str:
    """Return a case's status with its caveats, such as `ok, unverified`."""
    is_marked = case.is_unverified and case.status == Status.OK
    kind = "inference" if case.inference else ""
    return ", ".join(filter(None, [case.status, kind, caveats(not is_marked, case.cut_short)]))


def verification_of(case: CaseResult) -> str | None:
    """Return the value of the CSV column `verification`."""
    return "unverified" if case.is_unverified else "verified" if case.verified else None


def _basis(observation: Observation) -> str:
    if observation.rate is None:
        return observation.status
    basis = observation.basis or (
        "as stated"
        if observation.rate_is_stated
        else f"{observation.method} of {count(observation.reading_count, 'reading')}"
    )
    if observation.copies > 1:
        basis += f", over {observation.copies} copies"
    return f"{basis}, cut short" if observation.cut_short else basis


def observations_table(cases: Sequence[CaseResult]) -> Table:
    """List each rate read from a program's output, with the line that it came from."""
    rows = [
        [case.id, number(observation.rate), _basis(observation), f"{observation.source}:{observation.line}"]
        for case in cases
        for observation in case.observations
    ]
    return Table(["case", ">rate", "which is", "from"], rows)


def _placements_table(cases: Sequence[CaseResult]) -> Table:
    """List both of the bus bandwidths that nccl-tests gives for each size."""
    rows = [
        [
            case.id,
            *(number(case.metrics[name].value) for name in ("out_of_place_rate", "in_place_rate")),
            number(1e6 * case.metrics["call_seconds"].value) if "call_seconds" in case.metrics else "-",
        ]
        for case in cases
        if case.rate and case.observations and case.observations[0].tool == NCCL_TESTS
    ]
    return Table(["case", ">out of place, GB/s", ">in place, GB/s", ">a call, µs"], rows)


SECTIONS = (
    Section("Bus bandwidths of nccl-tests", lambda report: [_placements_table(report.cases)]),
    Section(
        "What the logs say", lambda report: [observations_table(report.cases)] if report.is_imported else []
    ),
    Section(
        "Curves that the programs printed",
        chart=lambda report: charts.printed(report.cases),
        caption="Each curve is from the case's last round.",
    ),
)
