"""The report and the check of runs that were submitted together."""

import pytest
from commands import in_process, read_json
from runs import PACKAGES, platform, write_run

from trainmark.store import records
from trainmark.store.layout import GROUP_FILE
from trainmark.store.records import RunGroup


def write_group(path, rates, second=None):
    """One job of one rank and one of two."""
    for ranks, machine in ((1, platform()), (2, second or platform())):
        write_run(
            path / f"{ranks}n", lambda case, n: rates[case.axes.ranks], machine, workloads="wlm", ranks=ranks
        )
    records.write(path / GROUP_FILE, RunGroup(1, {"1n": None, "2n": None}, [1, 2]))
    return path


def test_the_report_has_the_problems_stack_and_machine_of_every_job(tmp_path):
    other = platform(name="n7", shared_memory_bytes=2**26, packages={**PACKAGES, "torch": "2.1.2"})
    report = read_json("report", write_group(tmp_path, {1: 100, 2: 190}, other))
    assert [(job["job"], job["platform"]["host"]["name"]) for job in report["jobs"]] == [
        ("1n", "n1"),
        ("2n", "n7"),
    ]
    assert [problem["problem"][:6] for problem in report["problems"] if "shm" in problem["problem"]] == [
        "In 2n:"
    ]
    assert [(stack["stack"], stack["versions"]["torch"]) for stack in report["stacks"]] == [
        ("default", PACKAGES["torch"]),
        ("default in 2n", "2.1.2"),
    ]
    text = " ".join(in_process("report", tmp_path, "--full").stdout.split())
    assert "torch is 2.1.2 on job 2n" in text
    assert "host of 2n n7" in text


@pytest.fixture
def reference(tmp_path):
    good = write_group(tmp_path / "good", {1: 100, 2: 190})
    assert in_process("reference", good, "--output", tmp_path / "ours.toml").returncode == 0
    return tmp_path / "ours.toml"


@pytest.mark.parametrize(("rate", "result", "code"), [(190, "pass", 0), (150, "miss", 1)])
def test_each_reference_is_checked_in_the_job_that_has_its_case(tmp_path, reference, rate, result, code):
    verdict = read_json(
        "check", write_group(tmp_path / "new", {1: 100, 2: rate}), "--reference", reference, code=code
    )
    assert [(check["job"], check["result"]) for check in verdict["checks"]] == [
        ("1n", "pass"),
        ("2n", result),
    ]


def test_a_reference_that_no_job_has_is_an_error(tmp_path, reference):
    reference.write_text(reference.read_text().replace("-r2", "-r4"))
    verdict = read_json("check", tmp_path / "good", "--reference", reference, code=1)
    assert [(check["job"], check["result"]) for check in verdict["checks"]] == [
        ("1n", "pass"),
        (None, "error"),
        ("2n", "unchecked"),
    ]
