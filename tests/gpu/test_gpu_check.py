"""Rehearses `make gpu-check` on the simulated GPU."""

import os
import re
import subprocess
import sys
import tarfile

import pytest
from commands import ROOT, processes_naming, run_json, wait_for

pytestmark = [pytest.mark.simulated, pytest.mark.long]


def test_it_stops_goes_on_and_leaves_an_archive_and_a_summary_without_speeds(gpu, tmp_path):
    results, environment = tmp_path / "results", {**os.environ, **gpu()}
    command = ["make", "-s", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", f"WHEELS={tmp_path}"]
    command += [f"RESULTS={results}", "SIZE=tiny"]

    def check(*variables):
        done = subprocess.run([*command, *variables], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def endings():
        return {path: path.read_bytes() for path in results.glob("steps/modern/run/trials/*/*/ending.json")}

    assert "It stopped with 11 steps left" in check("MINUTES=0.001")
    assert "| modern | not begun |" in (results / "summary.md").read_text()

    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as interrupted:
        wait_for(lambda: endings() or interrupted.poll() is not None, 300)
        interrupted.terminate()
        assert "It stopped with 11 steps left" in interrupted.stdout.read()
    finished_early = endings()
    assert 0 < len(finished_early) < 7
    assert "| modern | stopped (" in (results / "summary.md").read_text()
    wait_for(lambda: not processes_naming(results))

    printed = check("STEPS=modern")
    assert "left" not in printed
    assert finished_early.items() < endings().items()

    with tarfile.open(results / "gpu-check.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert (results / "gpu-check.tar.xz").stat().st_size < 1_000_000
    summary = (tmp_path / "gpu-check" / "summary.md").read_text()
    for row in ("| modern | done (7 ok) |", "| classic | not begun |"):
        assert row in summary
    assert not re.search(r"/s\b|FLOP|MFU|\d (s|ms|min)\b", summary + printed)
    for case in run_json("report", tmp_path / "gpu-check" / "steps" / "modern" / "run")["cases"]:
        shown = re.search(rf"^\| {case['workload']} \| \d+ \| bf16 \| ([\d.,]+) \|$", summary, re.MULTILINE)
        peak_bytes = case["efficiency"]["peak_memory_bytes"]
        assert float(shown[1].replace(",", "")) == pytest.approx(peak_bytes / 2**20, rel=1e-3)
