import dataclasses

import pytest
from runs import plan_setup, platform, write_run

from trainmark.analysis.report import make_report
from trainmark.launch.preflight.batch_search import search
from trainmark.plan.placement import Node, place
from trainmark.present.report import REPORT
from trainmark.worker.protocol import Load
from trainmark.worker.telemetry.records import DeviceTelemetry, Telemetry


def report_with(tmp_path, watts):
    devices = {
        f"GPU-{n}": DeviceTelemetry(0.9, 2**30, 70, None, power, [], 1) for n, power in enumerate(watts)
    }
    loads = {"n1": Load(0.0, Telemetry(9, 2.0, 0.0, 0.0, 150.0, devices))}
    return make_report(
        write_run(
            tmp_path / "run", lambda case, n: 1000, platform(gpus=2), loads=loads, workloads="wlm"
        ).read()
    )


def test_energy_is_that_of_all_copies_over_all_their_items(tmp_path):
    report = report_with(tmp_path, [300.0, 200.0])
    seen = report.cases[0].telemetry
    assert (seen.device_joules_per_item.value, seen.cpu_joules_per_item.value) == (500 / 2000, 150 / 2000)
    text = " ".join(REPORT.render(report, "text").split())
    assert "GPU-0 300 wlm GPU-1 200" in text
    assert "utilisation 90%; memory GiB 1.000; Celsius 70; throttled no" in text


def test_one_card_with_no_sensor_leaves_no_energy_rather_than_too_little(tmp_path):
    assert report_with(tmp_path, [300.0, None]).cases[0].telemetry.device_joules_per_item is None


@pytest.mark.parametrize(("native", "wanted"), [("native", "bf16"), ("bf16 needs Ampere", "fp32")])
def test_the_modern_suite_uses_bf16_on_an_accelerator_that_has_it(native, wanted):
    machine = platform(gpus=1)
    for kind, backend in machine.software.backends.items():
        machine.software.backends[kind] = dataclasses.replace(backend, precisions={"bf16": native})
    for device, precision in (("cuda", wanted), ("cpu", "fp32")):
        cases = plan_setup(machine, suite="modern", device=device).cases
        assert {(case.axes.precision, *case.modified) for case in cases} == {(precision,)}


def test_each_rank_gets_the_cores_near_its_device():
    def cpus(*near):
        return [seat.cpus for seat in place(4, 4, [Node("n", 4, tuple(range(8)), 8, near_cpus=near)], "cuda")]

    low, high = (0, 1, 2, 3), (4, 5, 6, 7)
    assert cpus(high, low, high, low) == [[4, 5], [0, 1], [6, 7], [2, 3]]
    assert cpus(high, high, high, high) == [[4, 0], [5, 1], [6, 2], [7, 3]]
    assert cpus((), (), (), ()) == cpus(low, low, (64,), (65,)) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("limit", [0, 1, 7, 64, 65, 199, 100_000])
def test_the_search_ends_within_a_hundredth_of_the_limit(limit):
    tried = search(64, lambda batch: "fits" if batch <= limit else "oom: no room")
    found = max((batch for batch, outcome in tried.items() if outcome == "fits"), default=0)
    assert limit - limit // 101 <= found <= limit
    assert len(tried) <= 20


def test_a_time_out_ends_the_search():
    assert list(search(64, lambda batch: "fits" if batch < 200 else "timeout: slow")) == [64, 128, 256]


def test_a_failure_that_is_not_about_memory_ends_the_search():
    assert search(64, lambda batch: "failed: no such module") == {64: "failed: no such module"}
