"""The web view: its list, its guard, and runs that are followed, started and stopped in Chromium."""

import html
import http.client
import json
import os
import re
import shutil
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
from commands import (
    TINY,
    in_process,
    processes_naming,
    read_json,
    start,
    wait_for,
    write_workload,
)
from runs import platform, write_run

from trainmark.store.invocations import request_stop
from trainmark.web.run_status import driver_of

HOSTILE = "<b onmouseover=x>&\"'é"


def ask(address, route="", form=None, token=True, headers=(), **query):
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    target = f"/{route}?{urlencode(query, doseq=True)}&{parts.query * token}"
    connection.request(
        "GET" if form is None else "POST", target, form and urlencode(form, doseq=True), dict(headers)
    )
    answer = connection.getresponse()
    return answer.status, html.unescape(answer.read().decode())


def make(path, rate=100):
    return write_run(path, lambda case, n: rate + n, workloads="wlm").path


@pytest.fixture
def runs(tmp_path):
    root = tmp_path / "runs"
    make(root / "before")
    make(root / "deep" / HOSTILE, rate=200)
    for name, change in {
        "newer": lambda text: text.replace('"format": 1', '"format": 99', 1),
        "cut": lambda text: text[:500],
        "odd": lambda text: json.dumps(
            {
                **json.loads(text),
                "setup": {**json.loads(text)["setup"], "scorings": [{"axes": {}, "cases": ["no"]}]},
            }
        ),
    }.items():
        manifest = make(root / name) / "manifest.json"
        manifest.write_text(change(manifest.read_text()))
    next(make(root / "torn").glob("trials/*/002/rank0.jsonl")).write_text('{"event": "resu')
    return root


@pytest.mark.browser
def test_the_list_shows_damage_filters_and_compares(runs, serve, tab):
    page = tab.page
    write_run(runs / "suite", lambda case, n: 100, platform(gpus=1), rounds=1)
    write_run(runs / "halted", lambda case, n: 100 if n < 3 else None, workloads="wlm", rounds=3)
    page.goto(address := serve(runs))
    assert dict(zip(tab.texts(".run a"), tab.texts(".run b"), strict=True)) == {
        "before": "complete",
        f"deep/{HOSTILE}": "complete",
        "suite": "complete",
        "halted": "stopped",
        "newer": "newer format",
        **dict.fromkeys(("cut", "odd", "torn"), "damaged"),
    }
    page.get_by_label("Pick torn").check()
    for words, expected in {
        "vae": {"suite"},
        "classic gpu": {"suite"},
        "cuda CARD": {"suite"},
        "cpu": {"before", f"deep/{HOSTILE}", "torn", "halted"},
        "stopped": {"halted"},
        "interval": set(),
        "COMPLETE wlm cpu": {"before", f"deep/{HOSTILE}"},
    }.items():
        page.get_by_label("Filter").fill(words)
        assert set(tab.texts(".run:visible a")) == expected, words
    for box in page.locator(".run:visible input").all():
        assert page.get_by_text("Compare two").is_disabled()  # the hidden pick does not count
        box.check()
    page.get_by_text("Compare two").click()
    page.wait_for_selector(".js-plotly-plot")
    assert tab.traces("The second run")[0]["x"][0] in (pytest.approx(205 / 105), pytest.approx(105 / 205))
    page.get_by_role("link", name="History").click()
    page.wait_for_selector("text=Rates over time")
    page.get_by_role("link", name="Runs").click()
    assert page.get_by_role("link", name="New run").count() == 0
    page.get_by_role("link", name="newer").click()
    page.wait_for_selector("text=from a newer trainmark")

    page.goto(address)
    assert "so far" not in page.locator(".run", has_text="halted").inner_text()
    page.clock.install()
    page.get_by_role("link", name="halted").click()
    assert tab.texts("h1") == ["Stopped after 2 of 3 trials"]

    def shows(message):
        wait_for(lambda: page.clock.fast_forward(5000) or message in page.locator("#lost").inner_text())

    (runs / "halted").rename(runs / "moved")
    shows("There is no such run in this folder. It may have been moved. This page")
    # As after a restart of the server, whose token is new.
    page.evaluate("byId('now').dataset.address = byId('now').dataset.address.replace('token=', 'token=old')")
    shows("The token is missing or wrong")
    serve.stop()
    shows("The server does not answer")
    tab.errors[:] = [error for error in tab.errors if not error.startswith("Failed to load resource")]


def test_only_loopback_with_the_token_and_from_its_own_pages(runs, serve):
    address = serve(runs)
    port = urlsplit(address).port
    [bound] = [
        net_connection.laddr.ip
        for net_connection in psutil.net_connections()
        if net_connection.status == "LISTEN" and net_connection.laddr.port == port
    ]
    assert bound == "127.0.0.1"
    for route in ("", "run", "state", "static/page.js"):
        assert [ask(address, route, token=token, name="before")[0] for token in (True, False)] == [200, 403]
    assert ask(address[:-1])[0] == ask(address + "%C3%A9")[0] == 403
    for name, value, status in (
        ("Origin", f"http://127.0.0.1:{port}", 200),
        ("Origin", "http://127.0.0.1:9", 403),
        ("Origin", "null", 403),
        ("Sec-Fetch-Site", "same-site", 403),
        ("Host", "localhost:9000", 200),  # a tunnel's near end
        ("Host", f"rebound.invalid:{port}", 403),
    ):
        assert ask(address, headers={name: value})[0] == status, (name, value)
    assert [ask(address, route, form={"workloads": "lenet"})[0] for route in ("start", "stop")] == [404, 404]


def test_nothing_outside_the_folder_is_served(runs, serve, tmp_path):
    outside = make(tmp_path / "outside")
    (tmp_path / "secret").write_text("precious")
    (runs / "link").symlink_to(outside)
    leaky = write_run(runs / "leaky", lambda case, n: "failed", workloads="wlm").path
    next(leaky.glob("trials/*/001")).joinpath("rank0.log").symlink_to(tmp_path / "secret")
    os.mkfifo(next(make(runs / "pipe").glob("trials/*/001")) / "rank1.log")
    address = serve(runs)
    for name in ("../outside", str(outside), "link", "before/../../outside", "before\0"):
        assert ask(address, "run", name=name)[0] == ask(address, "compare", name=["before", name])[0] == 404
    assert ask(address, "static/..%2F..%2Fapp.py")[0] == 404
    for name in ("leaky", "pipe"):
        status, text = ask(address, "run", name=name)
        assert status == 200
        assert "link or a special file" in text
        assert "precious" not in text
    assert "precious" not in in_process("report", leaky, "--format", "html").stdout


def test_the_form_takes_no_free_command_or_path(serve, tmp_path):
    workload_file = write_workload(tmp_path, "own")
    (tmp_path / "runs").mkdir()
    address = serve(tmp_path / "runs", "--allow-run")
    for name, value in (
        ("workloads", workload_file),
        ("strategy", workload_file),
        ("data", tmp_path),
        ("suite", tmp_path / "suite.toml"),
        ("site", tmp_path / "site.toml"),
        ("out", tmp_path / "elsewhere"),
        ("batch", "1 --out=elsewhere"),
        ("rounds", "0"),
    ):
        status, text = ask(address, "start", form={name: value})
        assert status == 400, name
        assert re.search(r'data-problem="\w*" role="alert">[^<]', text), name
    assert json.loads(ask(address, "warnings", form={"rounds": "x"})[1]) == ["Rounds: Give one whole number."]
    assert ask(address, "stop", form={}, name="anything")[0] == 400
    assert os.listdir(tmp_path / "runs") == []


@pytest.mark.browser
@pytest.mark.system
def test_a_run_started_elsewhere_is_followed_to_its_end(serve, tab, tmp_path):
    changes = """
    def loss(self, batch):
        if self.steps == 1:
            print("<i>hello</i> from the trial")
        time.sleep(0.01)
        return super().loss(batch)
    """
    (tmp_path / "runs").mkdir()
    address, out, page = serve(tmp_path / "runs"), tmp_path / "runs" / "live", tab.page
    with start(
        "run", write_workload(tmp_path, "slow", changes), *TINY, "--soak", "6s", "--rounds", 2, "--out", out
    ) as run:
        wait_for((out / "manifest.json").exists)
        page.goto(address)
        page.get_by_role("link", name="live").click()
        for seen in (
            "<i>hello</i> from the trial",
            "Rate in this trial",
            "Cores in use",
        ):
            page.locator("#now").get_by_text(seen).wait_for()
        now = page.wait_for_function(
            "() => byId('rates').querySelector('td') && byId('now').innerText"
        ).json_value()
        assert "1 of 2 trials done, " in now
        shown = float(re.search(r"1 of 2\t([\d,.]+)", now)[1].replace(",", ""))
        assert not page.locator("#stop").is_visible()
        page.locator("#now").wait_for(state="hidden")
        assert run.wait(60) == 0
    # On a busy machine the headline is that the rate fell.
    (headline,) = re.findall("<h1>(.*)</h1>", (out / "report.html").read_text())
    assert headline.startswith(("slow: ", "The rate did not hold"))
    page.locator("h1", has_text=html.unescape(headline)).wait_for()
    assert not (out / "live.json").exists()
    assert shown == pytest.approx(read_json("report", out)["cases"][0]["rates"][0], rel=1e-3)


@pytest.fixture
def ending_runs(tmp_path):
    """A run outlives its server, so a test that fails must stop it."""
    yield
    for run in tmp_path.glob("runs/*"):
        if driver := driver_of(run):
            request_stop(run, driver)


@pytest.mark.browser
@pytest.mark.system
@pytest.mark.usefixtures("ending_runs")
def test_the_form_checks_and_starts_a_run_that_a_restarted_server_stops(serve, tab, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "site.toml").write_text('[stacks.other]\nenvironment = { PLANTED = "1" }\n')
    page = tab.page
    arguments = (tmp_path / "runs", "--allow-run", "--site", tmp_path / "site.toml")
    page.goto(serve(*arguments))
    page.get_by_role("link", name="New run").click()
    page.locator("#field-device option", has_text=re.compile("default: (cpu|cuda)")).wait_for(
        state="attached"
    )
    has_gpu = bool(shutil.which("nvidia-smi"))
    assert page.locator("#field-device option").all_text_contents()[1:] == ["cpu", *["cuda"] * has_gpu]
    page.get_by_label("Rounds").fill("abc")
    page.get_by_label("Window").fill("0.05")
    page.locator("#field-rounds + * .problem", has_text="Give one whole number.").wait_for()
    page.get_by_label("Rounds").fill("500")
    for name in ("vae", "other", "jax"):
        page.get_by_label(name, exact=True).check()
    page.locator("#warnings", has_text="jax cannot run vae").wait_for()
    page.get_by_label("jax", exact=True).uncheck()
    page.locator("#warnings li").first.wait_for(state="detached")
    page.get_by_label("Size").select_option("tiny")
    page.locator("#field-seconds[placeholder='0.2']").wait_for()
    page.get_by_role("button", name="Start").click()
    page.locator("#rates td", has_text="vae").wait_for()
    [run] = (tmp_path / "runs").iterdir()

    page.goto("about:blank")
    serve.stop()
    page.goto(address := serve(*arguments))
    status, text = ask(address, "start", form={"workloads": "lenet"})
    assert (status, os.listdir(run.parent)) == (400, [run.name])
    assert f"{run.name}</a> is still running" in text
    page.get_by_role("link", name="New run").click()
    page.locator("#busy").get_by_role("link", name=run.name).click()
    driver = psutil.Process(json.loads((run / "legs" / "001.json").read_text())["pid"])
    driver.suspend()  # so that the page can be seen before it has stopped
    try:
        page.get_by_role("button", name="Stop").click()
        page.locator("h1", has_text="Stopping after").wait_for()
        assert not page.locator("#stop").is_visible()
    finally:
        driver.resume()
    page.locator("#now").wait_for(state="hidden")

    wait_for(lambda: not processes_naming(run))
    report = read_json("report", run)
    [case] = report["cases"]
    assert tab.texts("h1") == [f"Stopped after {len(case['rates'])} of 500 trials"]
    assert f"trainmark run --resume {run}" in tab.texts("pre")
    assert (report["complete"], case["id"]) == (False, "vae-tiny-b8-fp32-r1-stack.other")
    assert json.loads((run / "manifest.json").read_text())["setup"]["timing"]["window_seconds"] == 0.05
    assert os.listdir(run / "legs") == ["001.json"]
