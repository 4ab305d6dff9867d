import dataclasses

import pytest
from fleets import machine
from probe_runs import probe_report
from runs import measurements, plan_setup

from trainmark.analysis.verification import verify
from trainmark.present.document import as_text
from trainmark.present.sections import SECTIONS
from trainmark.store.artifacts.excerpts import Excerpts
from trainmark.worker.protocol import Window

LATENCY, BUS = 20e-6, 400e9


def curve(top, wobble=1.0, stopped_by=None):
    """An all-reduce on eight ranks that takes a latency, and 1.75 times its size over the bus."""
    sizes = [2**power for power in range(3, top + 1)]
    seconds = [wobble * (LATENCY + 1.75 * size / BUS) for size in sizes]
    return {"sweep": {"message_bytes": sizes, "seconds": seconds, "stopped_by": stopped_by}}


def swept(path, details, rounds=6, **options):
    report = probe_report(path / "run", details, workloads="allreduce", sweep=True, rounds=rounds, **options)
    return report, report.cases[0].sweep


def text_of(report):
    return " ".join(as_text([block for section in SECTIONS for block in section.for_text(report)]).split())


def test_a_sweep_finds_the_latency_and_the_bandwidth_that_made_it(tmp_path):
    report, sweep = swept(tmp_path, lambda case, number: curve(33, 0.965 + 0.01 * number))
    assert (sweep.largest_bytes, sweep.growth_from_bytes, sweep.trend) == (2**33, 2**31, "level")
    assert vars(sweep.latency_seconds) == pytest.approx(
        {"value": 20e-6, "low": 19.5e-6, "high": 20.5e-6}, 1e-4
    )
    assert vars(sweep.plateau) == pytest.approx(
        {"value": 400, "low": 400 / 1.025, "high": 400 / 0.975}, 0.002
    )
    megabyte = next(point for point in sweep.points if point.message_bytes == 2**20)
    assert megabyte.bus_bandwidth.value == pytest.approx(74.63, 1e-3)  # 1.835 MB in 24.59 microseconds
    assert "20.00 19.50 to 20.50 8 GiB 399.6" in text_of(report)
    assert "levelled" not in text_of(report)
    parts = [part for section in SECTIONS for part in section.for_page(report, Excerpts())]
    [chart] = [chart for part in parts for chart in getattr(part, "charts", ()) if "bus GB/s" in chart.title]
    assert chart.traces[0]["y"] == [point.bus_bandwidth.value for point in sweep.points]


def test_a_curve_that_still_rises_has_no_plateau(tmp_path):
    report, sweep = swept(tmp_path, lambda case, number: curve(24, stopped_by="memory"))
    assert (sweep.trend, sweep.plateau) == ("rising", None)
    assert "has not levelled off" in text_of(report)
    assert "too much of the memory" in text_of(report)


@pytest.mark.parametrize(("top", "has_plateau"), [(33, True), (24, False), (4, False)])
def test_one_round_claims_no_trend(tmp_path, top, has_plateau):
    report, sweep = swept(tmp_path, lambda case, number: curve(top), rounds=1)
    assert (sweep.trend, bool(sweep.plateau)) == ("unclear", has_plateau)
    assert {33: "whether the curve has", 24: "did not level off", 4: "too few sizes"}[top] in text_of(report)


def test_a_curve_that_falls_is_no_plateau(tmp_path):
    def falling(case, number):
        details = curve(33)
        details["sweep"]["seconds"][-1] *= 1.5
        return details

    _, sweep = swept(tmp_path, falling)
    assert (sweep.trend, sweep.plateau) == ("falling", None)


def test_the_curve_has_only_the_sizes_that_every_round_reached(tmp_path):
    report, sweep = swept(tmp_path, lambda case, number: curve(30 + (number > 2), stopped_by="time"))
    assert (sweep.largest_bytes, sweep.longer_rounds, sweep.stopped_by) == (2**30, 4, "time")
    assert "Some rounds went on to a larger size" in text_of(report)


def test_of_many_hosts_the_median_and_the_slowest_are_shown(tmp_path):
    options = {"hosts": "n[1-3]", "each_host": True, "rate": lambda case: 1e11 + int(case.axes.host[1])}
    text = text_of(swept(tmp_path, lambda case, number: curve(33), rounds=1, **options)[0])
    assert "on n2, the median of 3 hosts" in text
    assert "on n1, the slowest of 3 hosts" in text


def test_the_shapes_of_matmul_are_reported_with_how_often_each_was_chosen(tmp_path):
    def search(case, number):
        rates = [7e14, 7.5e14 + number * 1e12]
        return {
            "search": {"shapes": [[8, 8, 8], [2, 13, 4]], "flops_per_second": rates, "chosen": number // 2}
        }

    report = probe_report(tmp_path / "run", search, gpus=1, workloads="matmul", sweep=True, rounds=3)
    assert report.cases[0].sweep is None
    assert [shape.chosen_rounds for shape in report.cases[0].shapes] == [1, 2]
    assert "2 x 13 x 4 752,000 2 of 3" in text_of(report)


@pytest.mark.parametrize(
    ("name", "counted", "window_bytes", "failure"),
    [
        ("allgather", [700_000] * 3, 12_000_000, None),
        ("allgather", [700_000, 700_000, 0], 12_000_000, "1,400,000 bytes where 1,920,000 had to be sent"),
        ("allgather", [700_000] * 3, 18_000_000, "the bus bandwidth was 144 Mbit/s over a link of 100"),
        ("broadcast", [2_000_000, 0, 0], 6_000_000, None),
        ("sendrecv", [2_000_000, 0, 0], 6_000_000, "where 2,880,000 had to be sent"),
    ],
)
def test_a_collective_must_use_its_shaped_link(name, counted, window_bytes, failure):
    [case] = plan_setup(workloads=name, ranks=3, link_rate="100mbit").cases
    window = Window(10, window_bytes // 3, 1.0, 0.0, 0.0, 2, 0.1)
    ranks = [
        dataclasses.replace(rank, window=window, details={"message_bytes": 960_000, "counted_bytes": sent})
        for rank, sent in zip(measurements(case, [1] * 3), counted, strict=True)
    ]
    check = verify(case, "cpu", ranks)["link"]
    assert check.result == ("failed" if failure else "passed")
    assert not failure or failure in check.reason


@pytest.mark.parametrize(("stopped_by", "verdict"), [("time", "low"), ("memory", "unknown")])
def test_a_sweep_that_was_too_slow_to_reach_its_size_is_still_judged(tmp_path, stopped_by, verdict):
    short = curve(24, stopped_by=stopped_by)
    options = {"host": machine(gpus=8), "batch": 2**23, "rate": lambda case: 2e9}
    assert swept(tmp_path, lambda case, number: short, **options)[0].cases[0].expectation.verdict == verdict
