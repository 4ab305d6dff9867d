"""Runs on each host: the accept suite, and a GPU that breaks, is repaired and is tested again."""

import json

import pytest
from commands import in_process, run_json, trainmark, write_workload

from trainmark.plan.files.suite import load_suite
from trainmark.plan.options.layering import make_plan
from trainmark.store import folder
from trainmark.store.worker_snapshot import copy_worker

pytestmark = pytest.mark.simulated
SECOND = "device 1 (GPU-02000000-0000-0000-0000-000000000000)"
_BREAKING = """
def step(self, batch, trainer):
    folder = os.environ["SIMULATED_GPU_HEALTH"]
    if os.path.exists(f"{folder}/breaks"):
        for name, value in {"nvlink.4": 0, "pcie_replays": 900}.items():
            with open(f"{folder}/1.{name}", "w") as file:
                print(value, file=file)
        for _ in range(20):  # the sampler may start later than the trial
            with open(f"{folder}/1.xids", "a") as file:
                print("45 48", file=file)
            time.sleep(0.1)
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    return super().step(batch, trainer)
"""


def create_run(run, monkeypatch, **options):
    """A GPU's fingerprint takes the simulator hours, so the run's worker gets a small one."""

    def copy_with_small_fingerprints(code):
        copy_worker(code)
        with (code / "trainmark/worker/frameworks/pytorch/measure/host_checks.py").open("a") as file:
            file.write("_ACCELERATOR_WORK = (32, 2)\n")

    monkeypatch.setattr(folder, "copy_worker", copy_with_small_fingerprints)
    plan = make_plan({"size": "tiny", "each_host": True, "rounds": 1, "timeout": 120, **options})
    folder.RunFolder.create(run, plan, load_suite(plan.suite))


def test_every_case_of_the_accept_suite_runs_on_every_device(gpu, tmp_path, monkeypatch):
    create_run(tmp_path / "run", monkeypatch, suite="accept", seconds=0.05, scratch=str(tmp_path))
    # The simulator's speeds mean nothing, so they may or may not count against a device.
    done = trainmark("run", "--resume", tmp_path / "run", "--format", "json", env=gpu(count=2))
    report = json.loads(done.stdout)
    assert {case["workload"]: (case["status"], len(case["devices"])) for case in report["cases"]} == {
        name: ("ok", 1 if name == "peers" else 2) for name in load_suite("accept").workloads
    }
    [fingerprint] = json.loads((tmp_path / "run/checks/001.json").read_text())["fingerprints"]
    assert (len(fingerprint["by_device"]), len(set(fingerprint["by_device"].values()))) == (2, 1)
    assert done.returncode == {"pass": 0, "fail": 1}[report["acceptance"]["verdict"]]


def test_a_gpu_that_breaks_in_a_failed_trial_is_named_until_it_is_retried(gpu, tmp_path, monkeypatch):
    readings, run = tmp_path / "readings", tmp_path / "run"
    readings.mkdir()
    (readings / "breaks").touch()
    environment = {**gpu(count=2), "SIMULATED_GPU_HEALTH": str(readings)}
    create_run(run, monkeypatch, workloads=str(write_workload(tmp_path, "own", _BREAKING)), seconds=1.5)
    report = run_json("run", "--resume", run, env=environment, code=1)
    health = report["fleet"]["health"]
    assert [(fault["kind"], fault["part"]) for fault in health["faults"]] == [
        ("down", f"{SECOND}: NVLink"),
        ("errors", SECOND),
        ("errors", SECOND),
    ]
    text = " ".join(in_process("report", run, "--full").stdout.split())
    assert all(words in text for words in ("link 4", "grew by 900", "Xid 48", "Xid 45"))

    for name in ("breaks", "1.nvlink.4"):
        (readings / name).unlink()
    health = run_json("run", "--resume", run, "--retry-failed", env=environment)["fleet"]["health"]
    assert (health["faults"], health["notes"], health["gpus"], health["nvlinks"]) == ([], [], 2, 36)
    assert [entry for entry in health["not_checked"] if "RDMA" not in entry["what"]] == []
