"""Text, Markdown and HTML show one list of sections."""

import dataclasses
import html
import re
import shutil
from pathlib import Path

import pytest
from runs import platform, write_run

from trainmark.cli.results.report import read_report, render_report
from trainmark.present.document import Items, Table
from trainmark.present.html.blocks import Chart, Folds
from trainmark.present.sections.section import Collapsed, Section
from trainmark.store.artifacts.excerpts import Excerpts
from trainmark.worker.protocol import Load
from trainmark.worker.telemetry.records import DeviceTelemetry, Telemetry

FROZEN = Path(__file__).parents[1] / "frozen" / "format-1"
# These hold nothing but charts or folds.
PAGE_ONLY = {"Curves that the programs printed", "Loss curves", "Where a step's time goes", "Every case"}
FAILED_BATCHES = range(3, 17)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root = tmp_path_factory.mktemp("sections")
    for name in ("measured", "imported"):
        shutil.copytree(FROZEN / name, root / name)
    write_run(
        root / "hosts",
        lambda case, n: {"n2": 50, "n3": "failed"}.get(case.axes.host, 100),
        workloads="wlm",
        hosts="n[1-5]",
        each_host=True,
        rounds=1,
    )
    write_run(root / "scaling", lambda case, n: 100 * case.axes.ranks, workloads="wlm", ranks="1,2", rounds=1)
    gpu = DeviceTelemetry(0.9, 2**30, 63, None, 300.0, ["thermal"], 1)
    write_run(
        root / "batches",
        lambda case, n: "oom" if case.axes.batch in FAILED_BATCHES else 100,
        platform(gpus=1),
        loads={"n1": Load(0.0, Telemetry(9, 1.0, 0.0, 0.0, None, {"GPU-0": gpu}))},
        workloads="wlm",
        batch=",".join(map(str, [1, 2, *FAILED_BATCHES])),
        rounds=1,
    )
    return {path.name: read_report(path) for path in root.iterdir()}


def page_body(report):
    return re.sub(r"(?s)<script>.*</script>", "", render_report(report, "html"))


def page_titles(report):
    outside_folds = re.sub(r"(?s)<details.*?</details>", "", page_body(report))
    return [html.unescape(title) for title in re.findall("<h2>(.*)</h2>", outside_folds)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("measured", {"Cases", "Comparisons", "Scaling", "The machine"}),
        ("imported", {"Cases", "What the logs say"}),
        ("hosts", {"Not ok", "Faults", "Hosts", "Rates across the hosts"}),
        ("scaling", {"Notes", "Scaling"}),
        ("batches", {"Not ok", "Comparisons", "Accelerators during the timed windows"}),
    ],
)
def test_every_format_has_the_same_titles_in_the_same_order(reports, name, expected):
    report = reports[name]
    text_titles = re.findall(r"(?m)^(.+)\n-+$", render_report(report, "text", is_full=True))
    assert expected <= set(text_titles)
    assert re.findall(r"(?m)^## (.+)", render_report(report, "md")) == text_titles
    assert [title for title in page_titles(report) if title not in PAGE_ONLY] == text_titles


@pytest.mark.parametrize("format_name", ["text", "md", "html"])
def test_every_format_lists_all_of_many_failures(reports, format_name):
    shown = render_report(reports["batches"], format_name, is_full=True)
    assert shown.count("oom: it broke (log:") == len(FAILED_BATCHES)


def test_repeated_warnings_are_folded_on_a_page_and_none_is_lost(reports):
    report = reports["batches"]
    warnings = [dataclasses.replace(report.findings[0], message=f"Warning {n}.") for n in range(15)]
    report = dataclasses.replace(report, findings=warnings)
    assert "3 more warnings like these" in page_body(report)
    for shown in (page_body(report), render_report(report, "text", is_full=True)):
        assert re.findall(r"Warning (\d+)\.", shown) == [str(n) for n in range(15)]


def test_only_a_page_has_the_chart_its_caption_and_a_fold(reports):
    report, chart, items = reports["scaling"], Chart("Rates", [{"x": [1]}], {}), Items(["a line"])
    section = Section("Title", lambda _: [Collapsed("More", items)], lambda _: chart, "Caption")
    heading, *blocks = section.for_text(report)
    assert (heading.text, blocks) == ("Title", [items])
    _, caption, drawn, folds = section.for_page(report, Excerpts())
    assert (caption, drawn) == ("Caption", chart)
    assert isinstance(folds, Folds)
    assert folds.folds[0].content == [items]


def test_a_section_without_data_has_no_heading(reports):
    section = Section("Title", lambda _: [Table(["a"], []), Collapsed("More", Items([]))], caption="Caption")
    assert section.for_text(reports["scaling"]) == []
    assert section.for_page(reports["scaling"], Excerpts()) == []


def test_the_table_of_cases_has_a_column_for_micro_batches(tmp_path):
    write_run(tmp_path / "run", lambda case, n: 100, workloads="wlm", batch=8, micro_batch=2, rounds=1)
    assert re.search(
        r"(?m)^workload .* micro_batch ", render_report(read_report(tmp_path / "run"), "text", is_full=True)
    )
