"""The web view on a login node, while a batch job runs on other hosts."""

import html
import json
import re
import shlex
import sys
import time

import psutil
import pytest
from commands import TINY, wait_for

pytestmark = pytest.mark.cluster

FETCH = """
import sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open(sys.argv[1], b"" if sys.argv[2] == "POST" else None).read().decode())
"""


@pytest.fixture
def fetch(bed, folder):
    """Asks a server that runs on the head node, whose loopback only that host can reach."""
    site = bed.bare_site.with_name("web-site.toml")
    site.write_text(f"hosts = 'n[1-4]'\ndefaults.stack = 'bare'\n{bed.bare_site.read_text()}")
    with bed.start("serve", folder, "--allow-run", "--site", site, "--port", 0) as server:
        try:
            base, _, token = server.stdout.readline().strip().partition("?")

            def ask(route, method="GET"):
                address = f"{base}{route}?name=run&{token}"
                return bed.do("on", "head", sys.executable, "-IS", "-c", FETCH, address, method)

            yield ask
        finally:
            for process in (*psutil.Process(server.pid).children(recursive=True), server):
                process.terminate()


def test_a_slurm_job_on_two_hosts_is_followed_from_the_queue_until_it_is_stopped(
    bed, folder, untrained, fetch
):
    def state_when(condition):
        states = []
        wait_for(
            lambda: states.append(json.loads(fetch("state"))) or condition(states[-1]) or time.sleep(0.5)
        )
        return states[-1]

    def text(markup):
        return html.unescape(re.sub("<[^>]*>", "", markup))

    wait_for(lambda: not json.loads(fetch("check", "POST"))["looking"] or time.sleep(0.5))
    form = json.loads(fetch("check", "POST"))  # n1 was asked through ssh
    assert (form["devices"][0], form["devices_note"]) == ("cpu", "")
    assert "mps" not in form["devices"]

    run = folder / "run"
    (folder / "slow").touch()
    options = ["--scheduler", "slurm", "--nodes", 2, "--ranks", 2, "--rounds", 50, "--time", "10m"]
    [job] = bed.json("submit", *untrained, *TINY, *options, "--directive=--hold", "--out", run)["jobs"]
    queued = state_when(lambda state: "JobHeld" in state["report"])
    assert f"Queued as job {job['id']}" in queued["report"]
    bed.do("on", "head", "scontrol", "release", job["id"])

    running = state_when(lambda state: state["done"])
    hosts = bed.do(
        "on",
        "head",
        "scontrol",
        "show",
        "hostnames",
        bed.do("on", "head", "squeue", "-hj", job["id"], "-o", "%N").strip(),
    ).split()
    assert len(hosts) == 2
    assert f">{sum(int(host[1:]) for host in hosts)}.000 " in running["rates"]
    assert (running["running"], running["stoppable"], running["total"]) == (True, True, 50)
    assert "<b>running</b>" in fetch("")
    assert "run</a> is still running" in fetch("new")  # on hosts that the form would use

    fetch("stop", "POST")
    wait_for(lambda: not bed.do("on", "head", "squeue", "-hj", job["id"]).strip())
    page = text(state_when(lambda state: not state["running"])["report"])
    assert f"Stopped after {len(list(run.glob('trials/*/*/ending.json')))} of 50 trials" in page
    assert "Stopped from the web view" in page
    resume = shlex.split(re.search("trainmark (submit --resume .*)", page)[1])

    job = bed.json(*resume, "--directive=--hold")["jobs"][-1]
    bed.do("on", "head", "scancel", job["id"])
    assert (
        f"Job {job['id']} ended before trainmark started in it"
        in state_when(lambda state: "CANCELLED" in state["report"])["report"]
    )
