"""Comparisons along params and between workload files, on generated records."""

import csv
import dataclasses
import io
from pathlib import Path

import pytest
import runs
from commands import in_process, read_json, write_workload
from runs import plan_setup, write_run

from trainmark.analysis.compare import files
from trainmark.analysis.compare.paired import pairs
from trainmark.analysis.parity import Parity, verdict_for
from trainmark.analysis.report import make_report
from trainmark.launch.trials.rounds import Rounds
from trainmark.plan.compared_files import with_baseline_files
from trainmark.plan.options.layering import make_plan
from trainmark.present.sections.headline import headline
from trainmark.worker.protocol import SIZES, Description

READS = 'def build(self): self.param("width", 16)'
DESCRIPTIONS = {
    "a": Description("images"),
    "b": Description("images", dict.fromkeys(SIZES, 64), "bf16"),
    "c": Description("tokens"),
    "d": Description("tokens"),
}


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    monkeypatch.setattr(
        runs.Answers, "describe", lambda _, path: DESCRIPTIONS.get(Path(path).stem, Description())
    )
    return lambda names, changes="pass": [
        str(write_workload(tmp_path, name, f"{changes}  # {name}")) for name in names
    ]


def by_width(case, number):
    """The machine's speed changes from round to round, and a paired ratio cancels that."""
    return number * 6400 / int(case.axes.params.removeprefix("width="))


def test_a_param_gives_a_paired_ratio_in_every_format(write_files, tmp_path):
    folder = write_run(tmp_path / "run", by_width, workloads=write_files("a", READS), param=["width=8,32"])
    report = read_json("report", folder.path)
    [found] = report["comparisons"]
    assert [found[key] for key in ("axis", "baseline", "other", "verdict")] == [
        "param.width",
        "8",
        "32",
        "slower",
    ]
    assert [*found["ratio"].values()] == pytest.approx([0.25] * 3)
    assert [case["axes"]["params"] for case in report["cases"]] == [{"width": "8"}, {"width": "32"}]
    rows = csv.DictReader(io.StringIO(in_process("report", folder.path, "--format", "csv").stdout))
    assert [row["params"] for row in rows] == ["width=8", "width=32"]
    assert headline(make_report(folder.read()))[0].startswith("a: width 8 is 4.00 times as fast as width 32")


def test_separate_runs_match_by_value(write_files, tmp_path):
    options = {"workloads": write_files("a", READS)}
    first = write_run(tmp_path / "first", by_width, param=["width=8,16"], **options)
    second = write_run(tmp_path / "second", by_width, param=["width=32,8"], **options)
    found = read_json("compare", first.path, second.path)["comparisons"]
    assert [pair["reason"] for pair in found] == [None, "absent in the second run", "absent in the first run"]
    assert found[0]["ratio"]["value"] == pytest.approx(1)


def test_parity_at_one_value_says_nothing_of_another(write_files):
    setup = plan_setup(workloads=write_files("a", READS), framework="jax", param=["width=8,32"])
    passed = Parity("a", "jax", "default", "generated", "small", 4, "passed", None, params="width=8")
    assert [verdict_for([case], [passed]) for case in setup.cases] == ["passed", "not measured"]


def test_files_are_compared_where_their_units_agree(write_files, tmp_path):
    rates = {"a": 10, "b": 30, "c": 8, "d": 4, "vae": 1}
    folder = write_run(
        tmp_path / "run",
        lambda case, number: number * rates[case.workload],
        workloads=[*write_files("abcd"), "vae"],
    )
    report = make_report(folder.read())
    assert [(found.axis, found.other, found.baseline, found.pairs) for found in report.comparisons] == [
        ("workload", "b", "a", 9),
        ("workload", "d", "c", 9),
    ]
    assert [found.ratio.low for found in report.comparisons] == pytest.approx([3, 0.5])
    text = in_process("report", folder.path).stdout
    assert "batch (b has 64, not 32) and precision (b has bf16, not fp32)" in " ".join(text.split())
    assert "c is not compared with a: a counts images, and c counts tokens." in text
    assert report.comparisons[1].also_differs == []


def test_the_headline_says_what_else_differs(write_files, tmp_path):
    folder = write_run(tmp_path / "run", lambda case, _: case.axes.batch, workloads=write_files("ab"))
    line = headline(make_report(folder.read()))[0]
    assert line.startswith("b is 2.00 times as fast as a")
    assert line.endswith(
        "; they also differ in batch (b has 64, not 32) and precision (b has bf16, not fp32)"
    )


def test_compared_files_run_next_to_each_other_in_every_round(write_files, tmp_path):
    options = {"workloads": [*write_files("acb"), "vae"], "batch": "2,4"}
    run = write_run(tmp_path / "run", lambda *_: None, **options).read()
    order = Rounds(run, run.manifest.setup, ["n1"]).trials_left
    for number in range(1, 10):
        names = "".join("x" if case.workload in "ab" else "-" for case, at in order if at == number)
        assert names.strip("-") == "xxxx"


def test_files_are_paired_at_each_value_of_an_axis(write_files):
    paths = [*write_files("c"), *write_files("d", READS)]
    cases = plan_setup(workloads=paths, batch="2,4", param=["width=8,32"]).cases
    found = [(first, second) for axis, first, second in pairs(cases) if axis == "workload"]
    assert [(first.axes.batch, second.axes.batch, second.axes.params) for first, second in found] == [
        (batch, batch, f"width={width}") for batch in (2, 4) for width in (8, 32)
    ]


def test_inference_is_never_compared_with_training(write_files):
    paths = write_files("cd")
    trains, serves = plan_setup(workloads=paths).cases
    serves = dataclasses.replace(
        serves, definition=serves.definition.model_copy(update={"is_inference": True})
    )
    cases = with_baseline_files([trains, serves], make_plan({"workloads": paths}))
    assert (list(pairs(cases)), [case.compared_as for case in cases]) == ([], ["c", "d"])
    assert [finding.message for finding in files.findings(cases)] == [
        "d is not compared with c: c trains, and d does not."
    ]


def test_unnamed_units_and_equal_files_get_a_note(write_files):
    paths = write_files("xyz")
    Path(paths[2]).write_text(Path(paths[0]).read_text())
    unnamed, equal = (finding.message for finding in files.findings(plan_setup(workloads=paths).cases))
    assert unnamed.startswith("x and y both count items")
    assert equal.startswith("The files x and z have the same text")
