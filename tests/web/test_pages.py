"""Each kind of report, opened from a file in Chromium with no network."""

import contextlib
import json
import shlex
from pathlib import Path

import pytest
from commands import TINY, in_process, run_json, write_workload
from page_runs import bad_fleet, compared_run, write_suite
from PIL import Image
from runs import platform, write_run

from trainmark.store.records import Checks, Link
from trainmark.worker.protocol import Load
from trainmark.worker.telemetry.records import DeviceTelemetry, Telemetry, TelemetryPoint

pytestmark = pytest.mark.browser
HOSTILE = '</script><img src=x onerror="document.title=1"><a href="http://127.0.0.1:9">{{7*7}}</a>'
# The elements that a reader would have to scroll sideways for.
BEYOND_THE_EDGE = """() => [...document.querySelectorAll("main :is(td, th, pre, p, li, .chart)")]
    .filter(each => each.checkVisibility() && each.getBoundingClientRect().right > innerWidth + 1)
    .map(each => each.innerText)"""


@pytest.fixture(autouse=True)
def without_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def show(tab, tmp_path, *command):
    path = tmp_path / "page.html"
    done = in_process(*command, "--format", "html", "--output", path)
    assert done.returncode == 0, done.stderr
    return open_file(tab, path)


def assert_it_fits(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(BEYOND_THE_EDGE) == []


def open_file(tab, path):
    tab.page.context.set_offline(True)
    tab.page.goto(path.as_uri())
    assert [url for url in tab.requests if not url.startswith("data:")] == [path.as_uri()]
    assert tab.page.locator(".chart").count() == tab.page.locator(".js-plotly-plot").count()
    return tab.page


@pytest.mark.system
def test_a_real_run_leaves_a_page_with_its_failure_and_a_command_that_repeats_a_case(tab, tmp_path):
    broken = write_workload(
        tmp_path, "broken", f"def loss(self, batch):\n    print({HOSTILE!r})\n    raise KeyError('lost')"
    )
    options = ["--ranks", "1,2", "--batch", 4, "--steps", 4, "--rounds", 1, "--out", tmp_path / "run"]
    report = run_json("run", "lenet", broken, *TINY, *options, code=1)
    page = open_file(tab, tmp_path / "run" / "report.html")
    assert tab.texts("h1") == ["2 of 4 cases are not ok"]
    assert {"Cases", "Scaling", "Where a step's time goes", "Loss curves"} <= {*tab.texts("main > h2")}
    absent = ("Soak", "Hosts", "Accuracy", "Accelerators")
    assert not [title for title in tab.texts("main > h2") if title.startswith(absent)]

    box, last = page.locator(".box").first, page.locator("details").last
    own_line, command = box.locator("> pre").all_inner_texts()
    number = broken.read_text().splitlines().index("        raise KeyError('lost')") + 1
    assert (own_line, f"{broken}:{number}, in loss" in box.inner_text()) == ("raise KeyError('lost')", True)
    [log] = [text.removeprefix("Log: ") for text in box.locator("> p", has_text="Log: ").all_inner_texts()]
    assert HOSTILE in Path(log).read_text()
    page.emulate_media(media="print")
    assert command in box.inner_text()
    assert HOSTILE not in box.inner_text()
    page.emulate_media(media="screen")
    box.locator("summary", has_text="The end of the log").click()
    assert HOSTILE in box.locator("details pre").inner_text()
    last.locator("summary").click()
    assert "100% of the arithmetic was fp32" in last.inner_text()
    assert_it_fits(page, 390)
    [again] = run_json(*shlex.split(last.locator("pre").inner_text())[1:], cwd=tmp_path)["cases"]
    assert (again["id"], again["evidence"]["window"]["steps"]) == (report["cases"][1]["id"], 4)
    [again] = run_json(*shlex.split(command)[1:], cwd=tmp_path, code=1)["cases"]
    assert (again["id"], again["reason"]) == (report["cases"][2]["id"], report["cases"][2]["reason"])


def test_the_score_leads_the_charts_hold_the_intervals_and_names_stay_text(tab, tmp_path):
    (tmp_path / "s.toml").write_text(
        f'[workloads]\nvae = 1\n{json.dumps(HOSTILE)} = {{ workload = "wlm" }}\n'
    )
    curve = [TelemetryPoint(n, 0.9, 60.0 + n, None, 300.0) for n in range(4)]
    card = DeviceTelemetry(0.9, 2**30, 63, None, 300.0, ["thermal"], 1, curve)
    loads = {"n1": Load(0.0, Telemetry(9, 1.0, 0.0, 0.0, None, {"GPU-0": card}))}
    options = {"suite": str(tmp_path / "s.toml"), "batch": "2,4", "loads": loads}
    write_run(tmp_path / "run", lambda case, n: case.axes.batch * 50 + n, platform(gpus=1), **options)
    page = show(tab, tmp_path, "report", tmp_path / "run")
    assert tab.texts("h1") == ["Modified score 105.0 (95% interval 102.0 to 108.0) with batch 2"]
    [rates] = tab.traces("vae, ")
    assert (rates["x"], rates["error_x"]["array"]) == (pytest.approx([105, 205]), pytest.approx([3] * 2))
    assert tab.traces("Against batch 2")[0]["x"] == pytest.approx([205 / 105] * 2)
    assert tab.traces("°C")[0]["y"] == [60, 61, 62, 63]
    assert not [caption for caption in tab.texts("figcaption") if "MHz" in caption]
    assert any("throttled (thermal)" in line for line in tab.texts("li"))
    assert f"{HOSTILE} · batch 4" in page.locator(".ytick text").all_text_contents()
    assert (page.locator("main a, main img").count(), page.title()) == (0, "Run run - trainmark")
    assert_it_fits(page, 375)
    assert page.pdf().startswith(b"%PDF")


def test_a_fleet_has_a_map_and_every_case_opens(tab, tmp_path):
    options = {"workloads": "wlm", "hosts": "n[001-210]", "each_host": True, "rounds": 1}
    folder = write_run(tmp_path / "run", lambda case, n: 50 if case.axes.host == "n077" else 100, **options)
    folder.add(1, Checks([], [Link([f"n{n:03}", f"n{n + 1:03}"], 1e9) for n in range(1, 210)]))
    page = show(tab, tmp_path, "report", tmp_path / "run")
    assert page.locator(".tiles > div").count() == 210
    assert "n077: wlm runs at 50% of the usual rate" in " ".join(tab.texts("li"))
    case = page.locator("details", has_text="host.n077")
    case.locator("summary").click()
    assert "--hosts=n077" in case.locator("pre").inner_text()


def test_a_comparison_keeps_its_verdict_on_a_phone_and_its_figures_without_scripts(tab, browser, tmp_path):
    page = show(tab, tmp_path, "report", compared_run(tmp_path / "run").path)
    assert_it_fits(page, 390)
    chart = page.locator("figure", has_text="Against batch 4")
    assert chart.locator(".textpoint").all_text_contents() == ["4.000, faster", "1.100, unclear"]
    tick = chart.locator(".xtick text").get_by_text("1", exact=True).bounding_box()
    line = chart.locator(".shapelayer path").first.bounding_box()
    assert line["x"] + line["width"] / 2 == pytest.approx(tick["x"] + tick["width"] / 2, abs=2)
    assert page.locator("td", has_text="0.9000 to 1.300").locator("visible=true").count() == 1
    with contextlib.closing(browser.new_context(java_script_enabled=False)) as context:
        (page := context.new_page()).goto((tmp_path / "page.html").as_uri())
        assert page.locator(".chart:visible").count() == 0
        cells = page.locator("figure", has_text="Against batch 4").locator("td:visible").all_inner_texts()
        assert cells[-4:] == ["vae · batch 8", "1.100", "0.9000 to 1.300", "unclear"]


def test_a_fleets_faults_and_hosts_are_on_a_phone_and_on_paper(tab, tmp_path):
    page = show(tab, tmp_path, "report", bad_fleet(tmp_path / "run", 5, workloads="wlm,vae").path)
    assert "12 uncorrected ECC errors" in page.locator("main").inner_text()
    assert_it_fits(page, 390)
    hosts = page.locator("details", has_text="The figures of every host").locator("table")
    assert not hosts.evaluate("table => table.checkVisibility()")
    page.emulate_media(media="print")
    assert hosts.evaluate("table => table.checkVisibility()")
    assert_it_fits(page, 716)


def test_a_comparison_and_a_history(tab, tmp_path):
    suite = write_suite(tmp_path, ["wlm", "vae"])
    for night in range(10):
        write_run(
            tmp_path / "runs" / f"n{night}",
            lambda case, n, rate=100 - 30 * (night > 5) + night % 2: rate + n / 10,
            suite=suite,
        )
    show(tab, tmp_path, "compare", tmp_path / "runs/n0", tmp_path / "runs/n8")
    assert tab.texts("h1")[0].startswith("The second run is slower: its score is 0.70")
    assert tab.traces("The second run over the first")[0]["x"] == pytest.approx([70.5 / 100.5] * 2)
    tab.requests.clear()
    show(tab, tmp_path, "history", tmp_path / "runs")
    rate, step, *_ = tab.traces("wlm-small")
    assert (len(rate["y"]), step["name"], step["x"]) == (10, "step", [7])
    assert any("stepped down 30%" in line for line in tab.texts("li"))


@pytest.mark.system
def test_accuracy_and_the_inside_of_a_model_from_an_archive(tab, tmp_path):
    for number in range(40):
        (tmp_path / "set" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), 200 * (number % 2) + number).save(
            tmp_path / "set" / str(number % 2) / f"{number}.png"
        )
    options = [
        "--data",
        tmp_path / "set",
        "--epochs",
        3,
        "--rounds",
        2,
        "--keep-weights",
        "--out",
        tmp_path / "run",
    ]
    [case] = run_json("run", "lenet", *TINY, *options)["cases"]
    run_json("inspect", tmp_path / "run")
    assert in_process("pack", tmp_path / "run", "--output", tmp_path / "run.tgz").returncode == 0
    page = show(tab, tmp_path, "report", tmp_path / "run.tgz")
    assert tab.traces("Accuracy of lenet")[0]["y"][-1] == case["accuracy"]["final"]["value"]
    widths = page.locator(".pictures img").evaluate_all("every => every.map(one => one.naturalWidth)")
    assert len(widths) == 23
    assert min(widths) > 0


def test_any_other_result_is_a_page_too(tab, tmp_path):
    (tmp_path / "list.html").write_text(in_process("list", "--format", "html").stdout)
    open_file(tab, tmp_path / "list.html")
    assert "translator" in tab.texts("td")
