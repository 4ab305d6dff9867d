import json

import pytest
from commands import trainmark
from fleets import H100, machine
from runs import platform, write_run

from trainmark.analysis.report import make_report
from trainmark.errors import UserError
from trainmark.plan.files.cards import built_in
from trainmark.plan.files.healthy_ranges import published
from trainmark.plan.files.site import load_site
from trainmark.present.report import REPORT
from trainmark.store.records import InventoryRecord


def report_of(folder, workload, rate, host=None, site=None, **options):
    """`rate` is in the report's unit: one for all processes, or a list, or a function of the round."""

    def outcome(case, number):
        found = rate(number) if callable(rate) else rate
        return [1e9 * each for each in found] if isinstance(found, list) else 1e9 * found

    run = write_run(folder / "run", outcome, host or machine(), workloads=workload, **options)
    if site:
        (folder / "site.toml").write_text(site)
        survey = run.read().surveys[0]
        run.add(1, InventoryRecord(survey.platforms, cards=load_site(str(folder / "site.toml")).cards))
    return make_report(run.read())


@pytest.mark.parametrize(
    ("workload", "rate", "options", "verdict"),
    [
        ("matmul", 794_500, {"precision": "bf16"}, "as expected"),
        ("matmul", 540_000, {"precision": "bf16"}, "as expected"),  # as at a lower power limit
        ("matmul", 400_000, {"precision": "bf16"}, "low"),
        ("matmul", 1_200_000, {"precision": "bf16"}, "unknown"),  # above the datasheet
        ("matmul", 1_000, {"precision": "bf16", "batch": 512}, "unknown"),
        ("matmul", 50_000, {"precision": "fp32"}, "as expected"),
        ("membw", 2_970, {}, "as expected"),
        ("membw", 2_000, {}, "low"),
        ("transfer", 25, {}, "as expected"),  # the previous generation of PCIe
        ("transfer", 14, {}, "as expected"),  # eight lanes of it between the host and a switch
        ("transfer", 12, {}, "low"),
    ],
)
def test_a_probe_is_held_against_the_published_figure(tmp_path, workload, rate, options, verdict):
    report = report_of(tmp_path, workload, rate, **options)
    [case] = json.loads(REPORT.render(report, "json"))["cases"]
    assert case["expectation"]["verdict"] == verdict
    assert report.passed
    assert any(finding.kind == "low" for finding in report.findings) == (verdict == "low")
    if verdict != "unknown":
        assert (case["expectation"]["low"] <= rate <= case["expectation"]["high"]) == (verdict != "low")
        assert case["expectation"]["source"] in " ".join(REPORT.render(report, "text").split())


@pytest.mark.parametrize(
    ("host", "reason"),
    [
        (machine("NVIDIA H100"), "not in the table of cards"),
        (machine("NVIDIA H20"), "not in the table of cards"),
        (machine(f"{H100} MIG 1g.10gb", gib=10), "MIG slice"),
        (machine("AMD Instinct MI300X", gib=24), "a partition"),
        (platform(), "a CPU"),
    ],
)
def test_hardware_that_the_table_does_not_know_gets_no_verdict(tmp_path, host, reason):
    [case] = report_of(tmp_path, "membw", 1, host, size="full").cases
    assert (case.expectation.verdict, case.expectation.low) == ("unknown", None)
    assert reason in case.expectation.reason


@pytest.mark.parametrize(
    ("gpus", "options", "rate", "verdict"),
    [
        (8, {"batch": 2**23}, 367.6, "as expected"),  # a ring, with no reduction in the switch
        (8, {"batch": 2**23}, 476, "as expected"),
        (8, {"batch": 2**23}, 120, "low"),
        (8, {"batch": 1024}, 40, "unknown"),
        (3, {"batch": 2**23}, 120, "unknown"),
        (8, {"batch": 2**23, "hosts": "n[1-2]"}, 12, "unknown"),  # nothing says what joins the hosts
    ],
)
def test_a_collective_needs_a_large_message_and_a_known_fabric(tmp_path, gpus, options, rate, verdict):
    [case] = report_of(tmp_path, "allreduce", rate, machine(gpus=gpus), **options).cases
    assert case.expectation.verdict == verdict


def test_one_low_device_is_not_hidden_by_the_mean(tmp_path):
    [case] = report_of(tmp_path, "membw", [2970, 2970, 1900, 2970], machine(gpus=4)).cases
    assert case.rate.value > case.expectation.low
    assert (case.expectation.verdict, case.expectation.low_copies) == ("low", [2])


def test_rounds_on_both_sides_of_the_limit_make_the_finding_unclear(tmp_path):
    report = report_of(tmp_path, "membw", lambda number: 2000 if number % 3 else 2900)
    assert [finding.unclear for finding in report.findings if finding.kind == "low"] == [True]


def test_a_card_without_a_measurement_is_held_against_its_datasheet(tmp_path):
    [case] = report_of(tmp_path, "membw", 100, machine("NVIDIA L4", gib=22)).cases
    assert (case.expectation.verdict, case.expectation.low, case.expectation.high) == ("low", 180, 300)
    assert "datasheet" in case.expectation.source


def test_a_site_replaces_a_range_and_keeps_the_others(tmp_path):
    site = "[[cards.h100-sxm.expect]]\nprobe = 'matmul'\nprecision = 'bf16'\ntflops = [700, 800]\n"
    report = report_of(tmp_path, "matmul", 600_000, site=site, precision="bf16,fp16")
    assert [(case.expectation.verdict, case.expectation.low) for case in report.cases] == [
        ("low", 700_000),
        ("as expected", 477_000),
    ]
    assert report.cases[0].expectation.source == "the site file"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("probe = 'matmul'\ngb_per_second = [1, 2]", "given as tflops"),
        ("probe = 'membw'", "given as gb_per_second"),
        ("probe = 'matmull'\ntflops = [1, 2]", "Did you mean 'matmul'"),
        ("probe = 'matmul'\ntflops = [900, 500]", "lowest and the highest"),
        ("probe = 'matmul'\ntflops = 500", "lowest and the highest"),
        ("probe = 'matmul'\ntflops = [500000, 900000]", "not plausible"),
    ],
)
def test_a_mistake_in_a_range_is_named_with_its_line(tmp_path, table, message):
    (tmp_path / "site.toml").write_text(f"[[cards.h100-sxm.expect]]\n{table}\n")
    with pytest.raises(UserError, match=rf"site\.toml, line \d.*{message}"):
        load_site(str(tmp_path / "site.toml"))


def test_every_built_in_range_names_known_cards_and_ends_within_their_peaks():
    for healthy in published():
        for card in map(built_in().__getitem__, healthy.cards):
            for precision in healthy.precision:
                assert healthy.tflops[1] == dict(card.tflops)[precision]
            if healthy.probe == ["membw"]:
                assert healthy.gb_per_second[1] == card.memory_gb_per_second


def test_the_csv_has_the_verdict(tmp_path):
    report_of(tmp_path, "membw", 2_000)
    header, row = trainmark("report", tmp_path / "run", "--format", "csv").stdout.splitlines()
    assert row.split(",")[header.split(",").index("expectation")] == "low"
