"""The sections of a run report on how hard the hardware worked."""

import os

from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import value_of
from trainmark.plan.cases import FITS
from trainmark.present.document import Items, Table, duration, names, number, span, without_empty_columns
from trainmark.present.html import charts
from trainmark.present.sections.section import Section

HARDWARE_COLUMNS = [
    "flops_per_second",
    "share_of_matmul",
    "peak_memory_bytes",
    "device_joules_per_item",
    "cpu_joules_per_item",
]
_MAX_DEVICE_ROWS, _MAX_OPERATORS = 64, 5


def _scaled(value: float | None, unit: float) -> str:
    return number(None if value is None else value / unit)


def _shown(value: float | None, pattern: str) -> str:
    return "-" if value is None else format(value, pattern)


def hardware_cells(case: CaseResult) -> list[float | None]:
    """Return a case's values for the CSV columns in HARDWARE_COLUMNS."""
    efficiency, telemetry = case.efficiency, case.telemetry
    return [
        *(
            [
                value_of(efficiency.flops_per_second),
                value_of(efficiency.share_of_matmul),
                efficiency.peak_memory_bytes,
            ]
            if efficiency
            else [None] * 3
        ),
        *(
            [value_of(telemetry.device_joules_per_item), value_of(telemetry.cpu_joules_per_item)]
            if telemetry
            else [None] * 2
        ),
    ]


def mfu_of(case: CaseResult) -> float | None:
    """Return a case's model FLOPs utilisation, if it is known."""
    return value_of(case.efficiency.mfu) if case.efficiency else None


def share_notes(report: Report) -> Items:
    """Say for which cases the share of the matmul rate is withheld, and why."""
    withheld: dict[str, list[str]] = {}
    for case in report.cases:
        if case.efficiency and case.efficiency.share_reason:
            withheld.setdefault(case.efficiency.share_reason, []).append(case.id)
    return Items(
        [
            f"There is no share of the matmul rate for {names(cases)}: {why}."
            for why, cases in withheld.items()
        ]
    )


def mfu_notes(report: Report) -> Items:
    """Name the peaks that MFU divides by, and say why a case on an accelerator has no MFU."""
    peaks: dict[str, dict[str, float]] = {}
    lacking: dict[str, list[str]] = {}
    counted = [
        (case.id, efficiency)
        for case in report.cases
        if (efficiency := case.efficiency) and efficiency.flops_per_second
    ]
    for name, efficiency in counted if report.device != "cpu" else ():
        if peak := efficiency.mfu_peak:
            card = peak.card + (", as the site file gives it" if peak.from_site_file else "")
            peaks.setdefault(card, {})[peak.precision] = peak.flops_per_second
        elif efficiency.mfu_reason:
            lacking.setdefault(efficiency.mfu_reason, []).append(name)
    lines = [
        f"MFU is against the dense datasheet peak of {card}: "
        + ", ".join(f"{flops / 1e12:g} TFLOP/s in {precision}" for precision, flops in by_precision.items())
        + "."
        for card, by_precision in peaks.items()
    ]
    for reason, cases in lacking.items():
        which = "" if len(cases) == len(counted) else f" for {names(cases)}"
        lines.append(f"There is no MFU{which}: {reason}.")
    return Items(lines)


def table_of_known(header: list[str], rows: list[list[str]]) -> Table:
    """Return a table of the columns that have a value, or an empty one if only the first has."""
    table = without_empty_columns(Table(header, rows))
    return table if len(table.header) > 1 else Table(header, [])


def efficiency_table(report: Report) -> Table:
    """Show each case's FLOP/s, MFU, peak memory, CPU use and energy, where they are known."""
    rows = []
    for case in report.cases:
        if efficiency := case.efficiency:
            flops, share, memory, *joules = hardware_cells(case)
            cores = (
                (case.telemetry.trial_cores, case.telemetry.other_cores) if case.telemetry else (None, None)
            )
            rows.append(
                [
                    case.id,
                    _scaled(flops, 1e9),
                    _scaled(value_of(efficiency.matmul_flops_per_second) if share else None, 1e9),
                    _shown(share, ".0%"),
                    _shown(mfu_of(case), ".1%"),
                    _scaled(memory, 2**30),
                    *(_shown(amount, ".2f") for amount in cores),
                    *map(number, joules),
                ]
            )
    header = ["case", ">GFLOP/s", ">matmul GFLOP/s", ">share of matmul", ">MFU", ">peak GiB"]
    return table_of_known(
        [*header, ">cores busy", ">other load, cores", ">device J/item", ">CPU J/item"], rows
    )


def devices_table(report: Report) -> Table:
    """List each case's devices, or only the hottest if there are too many."""
    devices = [
        (case.id, device) for case in report.cases if case.telemetry for device in case.telemetry.devices
    ]
    if len(devices) > _MAX_DEVICE_ROWS:
        devices = sorted(devices, key=lambda pair: -(pair[1].celsius or 0))[:_MAX_DEVICE_ROWS]
    rows = [
        [
            name,
            device.host,
            device.device,
            _shown(device.use, ".0%"),
            _scaled(device.memory_bytes, 2**30),
            *(_shown(figure, ".0f") for figure in (device.celsius, device.megahertz, device.watts)),
            "-" if device.throttled is None else ", ".join(device.throttled) or "no",
        ]
        for name, device in devices
    ]
    return Table(
        ["case", "host", "device", ">utilisation", ">memory GiB", ">Celsius", ">MHz", ">watts", "throttled"],
        rows,
    )


def soak_table(report: Report) -> Table:
    """Compare the rates at the start and at the end of each soak."""
    rows = [
        [
            case.id,
            duration(soak.seconds),
            number(soak.first_rate.value),
            number(soak.last_rate.value),
            number(soak.ratio.value),
            span(soak.ratio.low, soak.ratio.high),
            soak.verdict,
        ]
        for case in report.cases
        if (soak := case.soak)
    ]
    return Table(
        ["case", "duration", ">first rate", ">last rate", ">last over first", "95% interval", "the rate"],
        rows,
    )


def _largest_batch(case: CaseResult) -> str:
    above = [(batch, reason) for batch, reason in case.tried_batches.items() if batch > case.axes.batch]
    if case.tried_batches.get(case.axes.batch) != FITS:
        return f"{case.id}: no batch was found to fit."
    return f"{case.id}: {case.axes.batch} fits" + (
        "; {} gave {}.".format(*min(above)) if above else ", the largest size that is tried."
    )


def largest_batches(report: Report) -> list[str]:
    """Return a sentence for each case that searched for the largest batch that fits."""
    return [_largest_batch(case) for case in report.cases if case.tried_batches]


def _profiles(report: Report) -> list[str]:
    lines = []
    for case in report.cases:
        if profile := case.profile:
            costliest = [f"{name} {share:.0%}" for name, share in profile.costliest_operators.items()][
                :_MAX_OPERATORS
            ]
            lines.append(f"{os.path.join(report.run, case.job or '', profile.trace)} {', '.join(costliest)}")
    return lines


SECTIONS = (
    Section(
        "Use of the hardware, for each rank",
        lambda report: [efficiency_table(report), share_notes(report), mfu_notes(report)],
        chart=lambda report: charts.efficiency(report.cases),
    ),
    Section(
        "Accelerators during the timed windows",
        lambda report: [devices_table(report)],
        chart=lambda report: charts.telemetry(report.cases),
        runs="all",
    ),
    Section(
        "Soak",
        lambda report: [soak_table(report)],
        chart=lambda report: charts.soaks(report.cases),
        runs="all",
        in_brief=True,
    ),
    Section("Largest batches", lambda report: [Items(largest_batches(report))], in_brief=True),
    Section("Traces for Perfetto", lambda report: [Items(_profiles(report))], in_brief=True),
)
