"""What needs no server. PBS has none that can be installed, so stand-ins give its documented answers."""

import os
import subprocess

import pytest
from commands import TINY, run_json, trainmark

from trainmark.schedulers import base, pbs

QSUB = """#!/bin/sh
grep -q -e '-q closed' "$1" && { echo "qsub: Unknown queue" >&2; exit 170; }
if grep -q select=99 "$1"; then touch "$STATE/never"; else
  printf '%s\\n' localhost localhost > "$STATE/nodes"
  PBS_JOBID=7.server PBS_NODEFILE="$STATE/nodes" bash "$1"
fi
echo 7.server
"""
QSTAT = """#!/bin/sh
if [ -e "$STATE/never" ]; then
  printf 'Job Id: 7.server\\n    job_state = Q\\n'
  printf '    comment = Can Never Run: Insufficient amount of res\\n\\tource: ngpus\\n'
elif [ -n "$PBS_JOBID" ]; then
  printf 'Job Id: 7.server\\n    resources_used.walltime = 00:10:00\\n'
  printf '    job_state = R\\n    Resource_List.walltime = 01:00:00\\n'
elif [ "$1" = -x ]; then printf 'Job Id: 7.server\\n    job_state = F\\n    Exit_status = 0\\n'
else echo "qstat: 7.server Job has finished, use -x or -H to obtain historical job information" >&2; exit 35
fi
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    for name, text in {
        "qsub": QSUB,
        "qstat": QSTAT,
        "qdel": '#!/bin/sh\necho "$1" > "$STATE/deleted"',
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("STATE", str(tmp_path))


def test_a_pbs_job_runs_the_plan_and_is_followed_to_its_end(tmp_path, stand_ins):
    run = tmp_path / "it's a $run"
    report = run_json("submit", "toy_reg", *TINY, "--scheduler", "pbs", "--quick", "--wait", "--out", run)
    assert (report["cases"][0]["hosts"], report["legs"][0]["allocation"]) == (["localhost"], "pbs 7.server")
    assert run_json("status", run)["jobs"][0]["state"] == "ended"


def test_pbs_tells_the_time_that_is_left(tmp_path, stand_ins, monkeypatch):
    (tmp_path / "nodes").write_text("b\nb\na\na\n")
    monkeypatch.setenv("PBS_JOBID", "7.server")
    monkeypatch.setattr(pbs.time, "time", lambda: 1000)
    allocation = pbs.allocation({"PBS_JOBID": "7.server", "PBS_NODEFILE": str(tmp_path / "nodes")})
    assert (allocation.hosts, allocation.end()) == (["b", "a"], 1000 + 50 * 60)


@pytest.mark.parametrize(
    ("options", "reason"),
    [(["--partition", "closed"], "Unknown queue"), (["--nodes", 99], "amount of resource: ngpus")],
)
def test_a_pbs_job_that_cannot_run_leaves_nothing(tmp_path, stand_ins, options, reason):
    done = trainmark("submit", "--scheduler", "pbs", *options, "--out", tmp_path / "run")
    assert (done.returncode, reason in done.stderr, (tmp_path / "run").exists()) == (2, True, False)
    assert (tmp_path / "deleted").exists() == ("--nodes" in options)


@pytest.mark.parametrize(
    ("scheduler", "lines"),
    [
        (
            "slurm",
            ["#SBATCH --nodes=4", "#SBATCH --exclusive", "#SBATCH --gres=gpu:4", '#SBATCH --account="a b"'],
        ),
        ("oar", ["#OAR -l /nodes=4,walltime=01:00:00", "#OAR --project 'a b'"]),
        ("pbs", ["#PBS -l select=4:ngpus=4", "#PBS -l place=scatter:excl", '#PBS -A "a b"']),
    ],
)
def test_a_dry_run_prints_a_script_and_an_estimate_without_pytorch(tmp_path, scheduler, lines):
    (tmp_path / "torch.py").write_text("raise ImportError")
    options = ["submit", "resnet50", "--scheduler", scheduler, "--ranks", "4,16", "--gpus-per-node", 4]
    options += ["--time", "1h", "--account", "a b", "--dry-run"]
    place = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}
    script = trainmark(*options, **place).stdout
    assert set(lines) <= set(script.splitlines())
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    [job] = run_json(*options, **place)["jobs"]
    assert (job["trials"], job["device_hours"]) == (18, pytest.approx(16 * job["estimated_seconds"] / 3600))
    assert os.listdir(tmp_path) == ["torch.py"]


def test_a_typing_mistake_is_caught_before_the_queue(tmp_path):
    done = trainmark("submit", "resnet5", "--scheduler", "slurm", cwd=tmp_path)
    assert (done.returncode, "Did you mean 'resnet50'" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "seconds"), [("1-02:03:04", 93_784), ("59:30\n", 3570), ("UNLIMITED", None), ("", None)]
)
def test_slurms_clock(text, seconds):
    assert base.clock_seconds(text) == seconds


def test_no_trial_is_started_that_cannot_finish(tmp_path):
    options = ["toy_reg", *TINY, "--out", tmp_path / "run"]
    done = trainmark("run", *options, env={"TRAINMARK_DEADLINE": "1"})
    assert (done.returncode, "the allocation ends" in done.stderr) == (3, True)
    assert not (tmp_path / "run" / "trials").exists()
