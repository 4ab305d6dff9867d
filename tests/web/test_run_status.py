"""What the web view says of a run that has not finished, and whom its Stop reaches."""

import dataclasses
import html
import os
import re
import shutil
import subprocess
import time

import pytest
from commands import in_process, wait_for
from runs import write_run

from trainmark.analysis.compare.across_runs import compare_runs
from trainmark.errors import UserError
from trainmark.plan.files.site import JobOptions
from trainmark.plan.files.suite import load_suite
from trainmark.plan.options.layering import make_plan
from trainmark.present.html.between import comparison_page
from trainmark.present.html.render import render_body
from trainmark.schedulers import slurm
from trainmark.schedulers.base import JobState
from trainmark.store import invocations, records
from trainmark.store.artifacts.live import LiveFile
from trainmark.store.folder import RunFolder
from trainmark.store.records import Submission
from trainmark.web.form import Form
from trainmark.web.run_index import RunIndex
from trainmark.web.run_launcher import RunLauncher
from trainmark.web.run_view import RunView


class Server:
    """A newly started server, without its routes."""

    def __init__(self, root):
        self.index = RunIndex(root)
        self.launcher = RunLauncher(self.index)
        self.view = RunView(self.index, self.launcher, Form(None, []))

    def state(self, name="run"):
        return self.view.state(name, "")

    def page(self, name="run"):
        return html.unescape(re.sub("<[^>]*>", "", self.state(name).report))

    def listed(self):
        return {entry.name: entry.state for entry in self.index.entries()}


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


@pytest.fixture
def run(tmp_path):
    return write_run(
        tmp_path / "run", lambda case, n: 100 * n if n < 3 else None, workloads="wlm", rounds=3
    ).path


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def write_leg(run, process=None, **changes):
    """Record this process, or another, as the run's first driver."""
    leg = invocations.this_process(1)
    if process:
        with open(f"/proc/{process.pid}/stat") as stat:
            changes.update(pid=process.pid, pid_start_ticks=int(stat.read().split()[21]))
    records.write_numbered(run / "legs", 1, dataclasses.replace(leg, **changes))


def test_a_killed_driver_has_died(server, run, bystander):
    write_leg(run, bystander)
    assert server.listed() == {"run": "running"}
    before = server.state()
    bystander.kill()
    bystander.wait()
    after = server.view.state("run", before.version)
    assert (before.running, after.running, server.listed()) == (True, False, {"run": "died"})
    assert "Died after 2 of 3 trials" in after.report
    assert f"trainmark run --resume {run}" in server.page()


def test_a_driver_on_another_host_is_silent_and_then_has_died(server, run):
    write_leg(run, host="elsewhere", hosts=["elsewhere", "n2"])
    assert [server.launcher.busy(hosts) for hosts in ([], ["n1"], ["n2"])] == [None, None, "run"]
    os.utime(run / "legs" / "001.json", (time.time() - 60,) * 2)
    assert "on elsewhere has been silent for 1 min" in server.state().sentence
    os.utime(run / "legs" / "001.json", (time.time() - 100,) * 2)
    assert "no longer sends its heartbeat" in server.page()


def test_a_run_that_ends_before_any_trial_is_not_called_queued(server, tmp_path):
    run = RunFolder.create(tmp_path / "run", make_plan({}), load_suite("classic")).path
    for leg, expected in (
        ({}, "Starting"),
        ({"ended": "2026-01-01T10:00:00"}, "Stopped before any trial"),
        ({"ended": "2026-01-01T10:00:00", "error": "It has no GPU."}, "Died before any trial"),
    ):
        write_leg(run, **leg)
        assert expected in (page := server.page())
        assert leg.get("error", "") in page
        assert "queued" not in page


def test_a_job_is_queued_only_while_the_scheduler_says_so(run, tmp_path, monkeypatch):
    records.write_numbered(run / "jobs", 1, Submission(1, "slurm", "7", invocations.now(), JobOptions()))
    for state, listed, said in (
        (JobState("pending", "PENDING (Priority)"), "queued", "Queued as job 7"),
        (JobState("unknown", "squeue timed out"), "queued", "is not known: squeue timed out."),
        (JobState("ended", "CANCELLED"), "stopped", f"trainmark submit --resume {run}"),
    ):
        monkeypatch.setattr(slurm, "status", lambda job, state=state: state)
        assert (server := Server(tmp_path)).listed() == {"run": listed}
        assert said in server.page()
    (run / "seal.json").unlink()  # as if it had been sent, with a job of another cluster
    assert "CANCELLED" not in Server(tmp_path).page()


def test_a_run_shows_its_rates_and_is_finishing_after_its_last_trial(server, run):
    write_leg(run, hosts=["n1"])
    (live := LiveFile(run)).update(doing="round 3", done=2, total=3)
    state = server.state()
    assert state.sentence.startswith("2 of 3 trials done")
    assert all(text in state.rates for text in ("150.0", "2 of 3", "100.0; 200.0"))
    live.close()
    assert server.state().sentence == "Finishing"


def test_a_fleet_shows_its_median_and_its_slowest_host(server, tmp_path):
    rates = {"a": 100, "b": 50, "c": 110}
    options = {"workloads": "wlm", "rounds": 2, "hosts": "a,b,c", "each_host": True}
    run = write_run(
        tmp_path / "run", lambda case, n: rates[case.axes.host] if n < 2 else None, **options
    ).path
    write_leg(run)
    assert all(text in server.state().rates for text in ("100.0", "3 of 3", "b at 50.00"))


def test_stop_signals_no_process_that_a_record_names(server, run, bystander):
    write_leg(run, bystander)
    assert server.state().stoppable
    server.launcher.stop("run")
    assert (server.listed(), server.state().stoppable) == ({"run": "stopping"}, False)
    os.utime(run / "legs" / "001.stop", (time.time() - 60,) * 2)
    assert f"It is process {bystander.pid} on" in server.state().sentence
    with pytest.raises(subprocess.TimeoutExpired):
        bystander.wait(0.2)


def test_stopping_a_copy_leaves_the_original_running(server, run):
    driver = invocations.OpenInvocation(run)
    shutil.copytree(run, run.with_name("copy"))
    server.launcher.stop("copy")
    time.sleep(0.6)
    assert not driver.poll_stop_request()
    server.launcher.stop("run")
    wait_for(driver.poll_stop_request, seconds=10)
    driver.close()
    time.sleep(0.6)
    assert server.listed()["run"] == "stopped"
    resumed = invocations.OpenInvocation(run)
    time.sleep(0.6)
    assert not resumed.poll_stop_request()


def test_another_users_run_is_not_stopped(server, run, monkeypatch):
    write_leg(run)
    monkeypatch.setattr(os, "getuid", lambda: run.stat().st_uid + 1)
    assert not server.state().stoppable
    with pytest.raises(UserError, match="belongs to another user"):
        server.launcher.stop("run")


def test_a_process_that_leaves_no_run_says_why_in_the_forms_words(server):
    for arguments, stops, said in (
        (["--link-rate=1gbit"], False, "Link rate shapes the links"),
        (["lenet"], True, "It was stopped before it had saved anything."),
    ):
        name = server.launcher.start(arguments, [])
        if stops:
            server.launcher.stop(name)
        wait_for(lambda name=name: not server.launcher.is_running(name))
        page = server.page(name)
        assert said in page or (stops and "Stopped before any trial" in page)


@pytest.mark.parametrize(
    ("rounds", "reason"),
    [
        ((5, 3), "both runs have"),
        ((3, 6), "the first run has"),
        ((6, 5), "the second run has"),
        ((6, 6), None),
    ],
)
def test_a_comparison_of_too_few_rounds_gives_that_as_its_reason(tmp_path, rounds, reason):
    paths = [
        write_run(
            tmp_path / f"{rate}", lambda case, n, rate=rate: rate + n, workloads="wlm", rounds=count
        ).path
        for rate, count in zip((100, 200), rounds, strict=True)
    ]
    text = " ".join(in_process("compare", *paths).stdout.split())
    assert (f"unclear because {reason} fewer than 6 rounds" in text) == bool(reason)
    assert ("needs a difference of 5%" in text) == (not reason)
    page = render_body(comparison_page(compare_runs(*(RunFolder(path).read() for path in paths))))
    assert ("<h1>Too few rounds for a verdict" in page) == bool(reason)
    assert "not clearly different" not in page
