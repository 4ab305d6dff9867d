"""`run --script` from the command line to the report."""

import shutil

import pytest
from commands import ROOT, TINY, by_workload, in_process, processes_naming, read_json, run_json, trainmark

pytestmark = pytest.mark.system
_FIRST_LINES = """
import os, sys
assert "torch" not in sys.modules and "RANK" not in os.environ and __name__ == "__main__"
assert open("input.txt").read() == "here"
import beside
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    (folder / "code").mkdir()
    (folder / "code" / "train.py").write_text(_FIRST_LINES + (ROOT / "examples" / "train.py").read_text())
    (folder / "code" / "beside.py").write_text("")
    (folder / "input.txt").write_text("here")
    (folder / "plain.py").write_text("print('done')")
    (folder / "picky.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()")
    return folder


@pytest.fixture(scope="module")
def report(folder):
    example = "code/train.py --width 16 --batch {batch} --accumulate {passes} --precision {precision}"
    scripts = [f"--script={script}" for script in (example, "plain.py", "picky.py --what")]
    options = ["--batch", 4, "--param", "passes=2", "--precision", "fp16"]
    options += ["--rounds", 1, "--steps", 10, "--out", "run"]
    counts = [f"--items-per-step={count}" for count in ("{batch}*{passes} rows", 1, 1)]
    return run_json("run", *TINY, *scripts, *counts, *options, cwd=folder, code=1)


def test_the_example_is_verified_and_its_rate_is_its_rows(report, folder):
    case = by_workload(report)["train"]
    assert (case["status"], case["verified"], case["unit"]) == ("ok", True, "rows/s"), case["reason"]
    evidence = case["evidence"]
    assert case["rate"]["value"] == pytest.approx(10 * 8 / evidence["window"]["seconds"])
    assert {evidence[check]["result"] for check in ("precision", "device", "trained", "counted")} == {
        "passed"
    }
    assert case["efficiency"]["flops_per_item"] == 5 * 2 * 16 * 16
    assert case["data_wait"] is None
    messages = [finding["message"] for finding in report["findings"]]
    assert "The rate takes your word that a step holds 8 rows, over its 2 backward passes." in messages
    assert not processes_naming(folder)


def test_a_script_that_does_not_train_has_failed_with_the_cause(report):
    cases = by_workload(report)
    assert cases["plain"]["status"] == cases["picky"]["status"] == "failed"
    assert cases["plain"]["reason"].startswith("the script ended without importing PyTorch")
    assert cases["picky"]["reason"].endswith("unrecognized arguments: --what")


def test_the_commands_that_read_runs_take_it(report, folder):
    assert read_json("report", "run", cwd=folder)["cases"] == report["cases"]
    assert "code/train.py" in (folder / "run" / "report.html").read_text()
    shutil.copytree(folder / "run", folder / "again")
    assert "rows/s" in in_process("compare", "run", "again", cwd=folder).stdout


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["train.py", "beside.py"])
def test_a_run_does_not_resume_after_an_edit(report, folder, name):
    source = (path := folder / "code" / name).read_text()
    path.write_text(source + "\n# edited")
    refused = trainmark("run", "--resume", "run", "--retry-failed", cwd=folder)
    path.write_text(source)
    assert "has changed" in refused.stderr


@pytest.mark.thorough
def test_a_script_that_never_steps_and_never_ends_is_told_so(tmp_path):
    (tmp_path / "waits.py").write_text("import time\ntime.sleep(600)")
    options = ["--rounds", 1, "--timeout", 5, "--out", "run"]
    [case] = run_json("run", *TINY, "--script", "waits.py", *options, cwd=tmp_path, code=1)["cases"]
    assert case["status"] == "timeout"
    assert "the script took no optimizer step" in case["reason"]
