"""The sections of a run report on probes: sweeps of collectives, and the links between devices."""

import collections
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmark.analysis.finding import CANNOT_TELL
from trainmark.analysis.metrics.device_pairs import DevicePairs
from trainmark.analysis.metrics.sweep import Sweep
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.stats import Estimate
from trainmark.plan.cases import case_id
from trainmark.present.document import Items, Table, count, names, number, span, with_interval
from trainmark.present.html import charts, figures
from trainmark.present.html.blocks import Charts
from trainmark.present.html.figures import FROM_ZERO, Line
from trainmark.present.sections.section import Blocks, Collapsed, Section

_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_TRENDS = {
    "rising": "The curve has not levelled off: it still rises at the largest size, so it has no plateau.",
    "falling": "The curve falls at the largest size, so it has no plateau.",
    "unclear": f"{CANNOT_TELL} whether the curve has levelled off.",
}
_STILL_CHANGING = (
    f"The curve did not level off, so no plateau is given. {CANNOT_TELL} whether that is typical."
)
_STOPS = {
    "memory": "The sweep ended early, since a larger size would take too much of the memory.",
    "time": "The sweep ended early, since one call already took long.",
}


def describe_size(size_bytes: int) -> str:
    """Format a size as `64 B` or `256 MiB`. One that was rounded to its ranks keeps four digits."""
    power = min(int(size_bytes * 1.0005).bit_length() - 1, 49) // 10
    return f"{size_bytes / 1024**power:.4g} {_SIZE_UNITS[power]}"


def on_hosts(cases: Sequence[CaseResult]) -> dict[str, list[CaseResult]]:
    """Group the cases that differ only in their host, by their id without it, from slowest to fastest."""
    groups = collections.defaultdict(list)
    for case in cases:
        groups[case_id(case.workload, replace(case.axes, host=None))].append(case)
    return {
        name: sorted(group, key=lambda case: case.rate.value if case.rate else 0.0)
        for name, group in groups.items()
    }


def _shown(cases: Sequence[CaseResult]) -> Iterator[tuple[str, CaseResult]]:
    """Yield each case with a label. Of many hosts, only the median one and the slowest are shown."""
    for name, group in on_hosts(cases).items():
        if len(group) == 1:
            yield group[0].id, group[0]
            continue
        for role, case in (("median", group[len(group) // 2]), ("slowest", group[0])):
            yield f"{name} on {case.axes.host}, the {role} of {len(group):,} hosts", case


def _cells(estimate: Estimate | None, factor: float = 1.0) -> list[str]:
    scaled = estimate and estimate.times(factor)
    return [number(scaled.value), span(scaled.low, scaled.high)] if scaled else ["-", "-"]


def _sweeps(report: Report) -> list[tuple[str, Sweep]]:
    shown = _shown([case for case in report.cases if case.sweep])
    return [(label, case.sweep) for label, case in shown if case.sweep]


def _caveats(sweep: Sweep) -> list[str]:
    sentences = [_TRENDS.get(sweep.trend), _STOPS.get(sweep.stopped_by or "")]
    if sweep.trend == "unclear" and not sweep.plateau:
        sentences[0] = _STILL_CHANGING if sweep.growth else "There are too few sizes to look for a plateau."
    if sweep.longer_rounds:
        sentences.append("Some rounds went on to a larger size, and their rate is of that size.")
    return list(filter(None, sentences))


def _curve(sweep: Sweep) -> Table:
    rows = [
        [describe_size(point.message_bytes), number(1e6 * point.seconds.value), *_cells(point.bus_bandwidth)]
        for point in sweep.points
    ]
    return Table([">size", ">time, µs", ">bus GB/s", "95% interval"], rows)


def _sweep_blocks(report: Report) -> Blocks:
    sweeps, labels = _sweeps(report), collections.defaultdict(list)
    rows = [
        [
            label,
            *_cells(sweep.latency_seconds, 1e6),
            describe_size(sweep.largest_bytes),
            *_cells(sweep.plateau),
            f"{sweep.growth.value - 1:+.0%} from {describe_size(sweep.growth_from_bytes)}"
            if sweep.growth and sweep.growth_from_bytes
            else "-",
        ]
        for label, sweep in sweeps
    ]
    for label, sweep in sweeps:
        for sentence in _caveats(sweep):
            labels[sentence].append(label)
    header = ["case", ">latency, µs", "95% interval", ">up to", ">plateau, GB/s", "95% interval", "growth"]
    curves = [
        block
        for label, sweep in ([] if report.fleet else sweeps)
        for block in (f"{label}:", Collapsed(count(len(sweep.points), "size"), _curve(sweep)))
    ]
    return [Table(header, rows), Items([f"{text} ({names(of)})" for text, of in labels.items()]), *curves]


def _sweep_chart(report: Report) -> Charts:
    drawn = []
    for name, group in on_hosts([case for case in report.cases if case.sweep]).items():
        lines = [
            Line(
                label.removeprefix(f"{name} on "),
                [(point.message_bytes, point.bus_bandwidth) for point in case.sweep.points],
                {"mode": "lines+markers"},
            )
            for label, case in _shown(group)
            if case.sweep
        ]
        ticks = [32**power for power in range(1, 8)]
        axis = {"type": "log", "tickvals": ticks, "ticktext": [*map(describe_size, ticks)]}
        drawn.append(figures.lines(f"{name}, bus GB/s", lines, "size", axis, FROM_ZERO))
    return charts.several(drawn)


def _matrix(matrix: DevicePairs) -> Table:
    cells = {
        (pair.source, pair.target): number(pair.rate.value) + ("" if pair.has_peer_access else "*")
        for pair in matrix.pairs
    }
    numbers = range(len(matrix.devices))
    return Table(
        ["from", *(f">to {target}" for target in numbers), "id"],
        [
            [source, *(cells.get((source, target), "-") for target in numbers), matrix.devices[source]]
            for source in numbers
        ],
    )


def _pair_blocks(report: Report) -> Blocks:
    blocks: list[str | Table] = []
    for label, case in _shown([case for case in report.cases if case.device_pairs]):
        assert case.device_pairs
        pairs = case.device_pairs.pairs
        slowest = min(pairs, key=lambda pair: pair.rate.value)
        sentence = (
            f"{label}: the median pair copies {number(statistics.median(pair.rate.value for pair in pairs))} "
            f"GB/s. The slowest, from device {slowest.source} to device {slowest.target}, copies "
            f"{with_interval(slowest.rate, 'GB/s')}."
        )
        if not all(pair.has_peer_access for pair in pairs):
            sentence += " A pair with a * has no peer access, so its copies go through the host's memory."
        blocks += [sentence, _matrix(case.device_pairs)]
    return blocks


SECTIONS = (
    Section(
        "Sweeps of message sizes", _sweep_blocks, _sweep_chart, charts.DOTS_CAPTION, runs="all", in_brief=True
    ),
    Section("Copies between devices, in GB/s", _pair_blocks, runs="all", in_brief=True),
)
