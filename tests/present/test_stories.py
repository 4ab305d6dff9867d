"""What a report says first is true, whole, and the same in all of its parts."""

import dataclasses
import html
import json
import re

import pytest
from fleets import accept_report
from page_runs import WORKLOADS, bad_fleet, busy_run, compared_run, write_suite
from runs import write_run

from trainmark.analysis.acceptance.faults import Fault
from trainmark.analysis.regression.references import Outcome, Verdict
from trainmark.analysis.report import make_report
from trainmark.analysis.stats import Estimate
from trainmark.present.document import Items
from trainmark.present.html import figures
from trainmark.present.html.blocks import Chart, Charts, Folds, Tiles
from trainmark.present.html.render import render_body
from trainmark.present.html.run import checked_page, page_of
from trainmark.present.report import REPORT
from trainmark.present.sections.acceptance import action_lines
from trainmark.present.sections.causes import lines_by_cause
from trainmark.present.sections.node_health import cases_table, fault_lines
from trainmark.store.artifacts.tracebacks import OwnLine, find_own_line


@pytest.fixture(scope="module", autouse=True)
def without_syncing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


def page(folder):
    return page_of(make_report(folder.read()), folder.path)


def of_kind(shown, kind):
    return [part for part in shown.parts if isinstance(part, kind)]


def charts_of(shown):
    drawn = of_kind(shown, Chart | Charts)
    return [chart for part in drawn for chart in (part.charts if isinstance(part, Charts) else [part])]


def words(shown):
    """What a reader sees of a page, without its tooltips."""
    return html.unescape(re.sub("<[^>]*>", "", render_body(shown)))


def test_one_round_on_a_busy_machine_is_amber_and_says_what_a_score_is(tmp_path):
    shown = page(busy_run(tmp_path / "run", suite=write_suite(tmp_path)))
    assert (shown.answer, shown.tone) == ("Score 100.0, a first look", "warn")
    assert "no interval" in shown.doubts[0]
    assert shown.doubts[1] == "Other load disturbed 2 of 6 cases."
    assert re.search(
        "geometric mean.* compares only with .* same suite, version and size", shown.parts[0].lines[0]
    )


def test_enough_rounds_are_green_only_on_an_idle_machine(tmp_path):
    assert page(busy_run(tmp_path / "busy", workloads="wlm", rounds=6)).tone == "warn"
    idle = page(busy_run(tmp_path / "idle", workloads="reso", rounds=6))
    assert (idle.tone, idle.doubts) == ("good", [])
    assert not re.search("(?i)suite|score", words(idle))


def test_the_first_chart_holds_each_case_against_a_standard(tmp_path):
    report = make_report(busy_run(tmp_path / "run", workloads="wlm,vae,reso").read())

    def first_chart(**shares):
        efficiency = dataclasses.replace(report.cases[0].efficiency, **shares)
        cases = [dataclasses.replace(report.cases[0], efficiency=efficiency), *report.cases[1:]]
        drawn = charts_of(page_of(dataclasses.replace(report, cases=cases), tmp_path))
        assert len({chart.title for chart in drawn}) == len(drawn)
        return drawn[0]

    assert charts_of(page_of(report, tmp_path)) == []  # three units, and nothing to hold them against
    chart = first_chart(share_of_matmul=Estimate(0.6))
    assert ("matmul rate" in chart.title, chart.traces[0]["x"]) == (True, [0.6])
    assert "not known for 2 other cases" in chart.note
    chart = first_chart(share_of_matmul=Estimate(0.6), mfu=Estimate(0.4))
    assert ("card's peak" in chart.title, chart.traces[0]["x"]) == (True, [0.4])
    missed = Outcome("wlm", None, "miss", "low", 100.0, "tokens/s", 125.0)
    [chart] = charts_of(checked_page(report, Verdict(2, report.run, False, [missed])))
    assert (chart.traces[0]["x"], chart.traces[0]["text"]) == ([0.8], ["0.8000, miss"])


def test_each_comparison_has_a_sentence_and_each_workload_its_own_axis(tmp_path):
    shown = page(compared_run(tmp_path / "run"))
    assert shown.answer.startswith("batch 8 against batch 4: ")
    assert shown.answer.endswith("in 2 comparisons (1 faster, 1 unclear)")
    wlm, vae = shown.parts[0].lines
    assert wlm.startswith("wlm: batch 8 is 4.00 times as fast as batch 4")
    assert re.match(r"vae: batch 8 ran 1.10 times .*0.90 to 1.30.* unclear which is faster", vae)
    assert [len(chart.traces[0]["x"]) for chart in charts_of(shown)] == [2, 2, 2]
    assert "median of the rounds' own ratios" in words(shown)


@pytest.mark.parametrize("ratio", [1e-9, 0.004, 0.3, 0.6, 0.97, 1.0, 1.004, 1.4, 2.9, 4.7, 60, 3e4])
@pytest.mark.parametrize("margin", [0, 0.02, 0.05])
def test_any_ratio_gets_a_log_axis_with_a_line_and_a_tick_at_1(ratio, margin):
    layout = figures.dots("", [figures.Row("a", Estimate(ratio))], margin=margin).layout
    axis, (line, *band) = layout["xaxis"], layout["shapes"]
    low, high = (10**end for end in axis["range"])
    assert (axis["type"], line["x0"], line["x1"]) == ("log", 1, 1)
    assert low < min(1, ratio) <= max(1, ratio) < high
    assert "1" in axis["ticktext"]
    assert 2 <= len(axis["tickvals"]) <= 6
    assert not band or 0.03 < ratio < 30


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, without_syncing):
    return bad_fleet(tmp_path_factory.mktemp("fleet") / "run")


@pytest.fixture(scope="module")
def fleet_report(fleet):
    return make_report(fleet.read())


def test_every_format_groups_faults_by_cause_with_the_hardware_first(fleet, fleet_report):
    expected = [
        "n2: each of GPU-1 and GPU-2 has a power limit of 400 W, and the fleet a power limit of 700 W",
        "n2: each of GPU-1 and GPU-2 has 12 uncorrected ECC errors",
        "n5: failed in wlm, vae, reso, lenet, translator and resnet50: it broke",
        f"n2: 6 workloads on device 1 (GPU-1) run at 69% of the usual rate: {', '.join(WORKLOADS)}",
    ]
    assert fault_lines(fleet_report.fleet) == expected
    shown = page_of(fleet_report, fleet.path)
    assert Items(expected) in shown.parts  # and so in no fold
    for text in (REPORT.render(fleet_report, "text"), REPORT.render(fleet_report, "md"), words(shown)):
        assert all(line in " ".join(text.split()) for line in expected)
        assert "No fault was found" not in text
    assert "found" not in json.loads(REPORT.render(fleet_report, "json"))["fleet"]


def test_the_map_the_table_and_the_cases_agree_with_the_faults(fleet, fleet_report):
    shown = page_of(fleet_report, fleet.path)
    assert shown.answer == "2 of 6 hosts have faults: n2, n5"
    [tiles] = of_kind(shown, Tiles)
    bad = {tile.name: tile.value for tile in tiles.tiles if tile.tone == "bad"}
    assert bad == {"n2": "69%", "n5": "failed"}
    row = cases_table(fleet_report).rows[0]
    assert (row[:3], row[-1]) == (["wlm", "5 of 6", "69.00"], "n[2,5]")
    folds = of_kind(shown, Folds)[-1].folds
    assert {(fold.cells[-1], fold.tone) for fold in folds if "host.n2" in fold.cells[0]} == {("slow", "bad")}


def test_a_fleet_that_is_not_complete_says_why(tmp_path):
    report = make_report(bad_fleet(tmp_path / "run", 5, is_checked=False, workloads="wlm").read())
    shown = page_of(report, tmp_path)
    for text in (" ".join(REPORT.render(report, "text").split()), words(shown)):
        assert "its trials have ended, but the hosts' arithmetic and links are not checked" in text
    assert f"trainmark run --resume {tmp_path / 'run'}" in words(shown)


def test_hosts_with_the_same_fault_share_a_line_and_other_faults_keep_theirs():
    faults = [Fault(host, "slow", "storage", "it restores slowly") for host in ("n1", "n2")]
    faults += [Fault("n3", "errors", f"GPU-{n}", f"GPU-{n} had Xid {n}") for n in (48, 79)]
    expected = ["n3: GPU-48 had Xid 48", "n3: GPU-79 had Xid 79", "n[1-2]: it restores slowly"]
    assert lines_by_cause(faults) == expected


def test_an_acceptance_names_every_part_to_look_at(tmp_path):
    changes = {("n2", "membw"): [1500e9] * 7 + [2900e9], ("n2", "matmul"): "failed", ("n2", "gpt"): "oom"}
    report = accept_report(tmp_path, changes, rounds=1)
    [line] = action_lines(report.acceptance, report.fleet)
    assert line.startswith("n2: look at the logs of matmul, gpt; ")
    assert all(f"device {n} (GPU-{n}): memory" in line for n in range(7))


def test_a_failed_case_leads_with_the_users_line_its_log_and_its_command(tmp_path):
    folder = write_run(tmp_path / "run", lambda case, n: "failed", workloads="wlm", rounds=1)
    [log] = [trial / "rank0.log" for trial in folder.path.glob("trials/*/001")]
    log.write_text(traceback_of(MINE, *[TORCH] * 200))
    text = words(page(folder))
    wanted = ("/home/me/net.py:12", "return self.model(x)", f"Log: {log}", "trainmark run wlm", "linear.py")
    places = [text.index(each) for each in wanted]
    assert places == sorted(places)


MINE = 'File "/home/me/net.py", line 12, in loss\n    return self.model(x)\n           ^^^^^^^^^^^^^'
OUTER = 'File "/home/me/net.py", line 5, in step\n    self.loss(x)'
TORCH = 'File "/opt/v/lib/python3.11/site-packages/torch/nn/modules/linear.py", line 9, in forward\n    f(x)'
WORKER = 'File "/runs/a/code/trainmark/worker/tasks.py", line 3, in perform\n    task()'
STANDARD = 'File "/usr/lib/python3.11/random.py", line 3, in choice\n    raise IndexError'
LINE = OwnLine("/home/me/net.py", 12, "loss", "return self.model(x)")


def traceback_of(*frames):
    return "Traceback (most recent call last):\n" + "".join(f"  {frame}\n" for frame in frames) + "Error: x\n"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (traceback_of(WORKER, OUTER, TORCH, MINE, TORCH, STANDARD), LINE),
        (re.sub("(?m)^", "[rank0]: ", traceback_of(MINE, TORCH)), LINE),
        (
            traceback_of(MINE)
            + "\nThe above exception was the direct cause of the following exception:\n\n"
            + traceback_of(WORKER),
            LINE,
        ),
        (traceback_of(MINE) + "It went on.\n" + traceback_of(WORKER, TORCH), None),
        (
            'Current thread 0x1 (most recent call first):\n  File "/home/me/net.py", line 12 in loss\n'
            '  File "/home/me/net.py", line 5 in step\n',
            dataclasses.replace(LINE, source=None),
        ),
        ("Killed", None),
    ],
)
def test_the_users_own_line_is_the_innermost_of_the_error_that_ended_the_trial(log, expected):
    assert find_own_line(log) == expected
