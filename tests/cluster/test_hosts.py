import json
import os
import time

import numpy
import pytest
import torch
from commands import TINY, by_workload, processes_naming, trainmark, wait_for, write_workload

pytestmark = pytest.mark.cluster

TWO = [*TINY, "--hosts", "n2,n1", "--ranks", 2, "--rounds", 1]
# Each rank takes its share of the same twelve rows, and saves its weights after five steps.
SHARDED = """
def build(self):
    super().build()
    torch.save(self.model.module.state_dict(), f"{__file__}.start{self.rank}")

def batches(self):
    rows = torch.randn(12, 16, generator=torch.Generator().manual_seed(1))
    return [rows.split(self.batch)[self.rank]]

def loss(self, batch):
    if self.steps == 6:
        torch.save(self.model.module.state_dict(), f"{__file__}.end{self.rank}")
    return super().loss(batch)
"""


@pytest.mark.parametrize("mpi", ["old", "openmpi5"])
def test_mpich_and_open_mpi_5_carry_a_long_environment_and_a_long_request(bed, folder, stacks, mpi):
    command = [
        "sh",
        "-c",
        'echo "rate: $((${#LONG1} + ${#LONG2} + ${#0} + ${#1}))"',
        "a" * 50_000,
        "b" * 50_000,
    ]
    (folder / "suite.toml").write_text(
        f"[workloads.long]\ncommand = {json.dumps(command)}\nrate_per_rank = 'rate: (.+)'"
    )
    options = ["--suite", folder / "suite.toml", "--site", bed.bare_site, "--stack", "bare"]
    variables = {
        "PATH": f"{stacks}/{mpi}/bin:{os.environ['PATH']}",
        "LONG1": "1" * 10**5,
        "LONG2": "2" * 10**5,
    }
    report = bed.json("run", *options, *TWO, "--launcher", "mpirun", "--out", folder / "run", env=variables)
    assert (report["cases"][0]["rates"], report["cases"][0]["hosts"]) == ([2 * 300_000], ["n2", "n1"])


def test_no_mpirun_depends_on_the_session_folder_that_all_others_share(bed, folder):
    base = bed.folder / "sessions"
    base.mkdir()
    blocked = {base / f"ompi.{host}.0" for host in ("head", "n1", "n2")}
    for path in blocked:
        path.touch()
    (folder / "suite.toml").write_text(
        "[workloads.echo]\ncommand = 'echo rate: 5'\nrate_per_rank = 'rate: (.+)'"
    )
    options = ["--suite", folder / "suite.toml", "--site", bed.bare_site, "--stack", "bare", *TWO]
    options += ["--launcher", "mpirun", "--out", folder / "run"]
    prefix = [*bed.prefix(), "env", f"OMPI_MCA_orte_tmpdir_base={base}"]
    done = trainmark("run", *options, "--format", "json", prefix=prefix)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["cases"][0]["rates"] == [10]
    assert set(base.iterdir()) == blocked


@pytest.mark.parametrize("launcher", ["ssh", "mpirun"])
def test_replicas_equal_one_process_on_the_joined_batch(bed, folder, launcher):
    (folder / "hosts").write_text("n2 slots=1  # first\n  n1:2")
    options = ["--hosts", folder / "hosts", "--ranks", 3, "--global-batch", 12, "--steps", 8, "--rounds", 1]
    workload = write_workload(folder, "sharded", SHARDED)
    [case] = bed.json("run", workload, *TINY, *options, "--launcher", launcher, "--out", folder / "run")[
        "cases"
    ]
    assert case["hosts"] == ["n2", "n1", "n1"]
    assert [member["hostname"] for member in case["evidence"]["distributed"]["members"]] == case["hosts"]
    assert (case["axes"]["batch"], case["transports"]) == (4, ["Gloo/Socket"])

    model = torch.nn.Linear(16, 16)
    model.load_state_dict(torch.load(f"{workload}.start0"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        (
            model(torch.randn(12, 16, generator=torch.Generator().manual_seed(1))) - 1
        ).square().mean().backward()
        optimizer.step()
    for rank in range(3):
        torch.testing.assert_close(torch.load(f"{workload}.end{rank}"), model.state_dict(), rtol=0, atol=1e-6)


def test_scaling_over_hosts_names_the_rank_that_is_waited_for(bed, folder):
    slow = "def loss(self, x): time.sleep(0.01 + 0.09 * self.rank); return super().loss(x)"
    options = ["--hosts", "n[1-2]", "--ranks", "1,2,4096", "--rounds", 3, "--steps", 10]
    options += ["--interface", "eth0"]
    options += ["--rendezvous", "n1:29411", "--out", folder / "run"]
    report = bed.json("run", write_workload(folder, "slow", slow), "convnet", *TINY, *options, code=1)
    assert [case["status"] for case in report["cases"]] == ["ok", "ok", "unsupported"] * 2
    assert [point["hosts"] for point in report["scaling"][0]["points"]] == [1, 2]
    stragglers = [finding for finding in report["findings"] if finding["kind"] == "straggler"]
    assert any(
        "rank 1 on n2" in straggler["message"] and "slow-tiny-b8-fp32-r2" in straggler["cases"]
        for straggler in stragglers
    )


def test_cases_take_turns_across_hosts_and_on_each_host(bed, folder):
    steady = write_workload(folder, "steady", "def loss(self, x): time.sleep(0.02); return super().loss(x)")
    options = ["run", steady, *TINY, "--hosts", "n[1-2]", "--rounds", 1, "--steps", 24]
    across = bed.json(*options, "--ranks", "1,2", "--out", folder / "across")
    assert [case["hosts"] for case in across["cases"]] == [["n1"], ["n1", "n2"]]
    each = bed.json(*options, "--each-host", "--batch", "4,8", "--out", folder / "each")
    assert [pair["interleaved_pairs"] for pair in (*across["comparisons"], *each["comparisons"])] == [1] * 3


def test_a_rank_that_dies_or_never_arrives_is_named(bed, folder):
    faults = {
        "dies": "def loss(self, x): return os.abort() if self.rank and self.steps > 2 else super().loss(x)",
        "raises": "def loss(self, x): return super().loss(x) + 1 / (1 - self.rank)",
        "healthy": "pass",
    }
    files = [write_workload(folder, name, changes) for name, changes in faults.items()]
    cases = by_workload(bed.json("run", *files, *TWO, "--out", folder / "a", code=1))
    assert cases["dies"]["reason"].startswith("rank 1 on n1: it was killed by SIGABRT")
    assert cases["raises"]["reason"].startswith("rank 1 on n1: ZeroDivisionError")
    assert cases["healthy"]["status"] == "ok"

    (folder / "sitecustomize.py").write_text(
        "import os, socket, time\n"
        "if socket.gethostname() == 'n1':\n"
        "    os.sched_setaffinity = lambda *_: time.sleep(600)\n"
    )
    options = ["--timeout", 10, "--out", folder / "b"]
    [case] = bed.json("run", "toy_reg", *TWO, *options, code=1, env={"PYTHONPATH": str(folder)})["cases"]
    assert case["status"] == "timeout"
    assert "rank 1 on n1 did not finish starting" in case["reason"]


def test_an_unreachable_host_fails_only_the_cases_that_need_it(bed, folder):
    options = ["--hosts", "n1,nowhere", "--ranks", "1,2", "--rounds", 1, "--out", folder / "run"]
    one, two = bed.json("run", "toy_reg", *TINY, *options, code=1)["cases"]
    assert (one["status"], two["status"]) == ("ok", "failed")
    assert two["reason"].startswith("nowhere: ssh: Could not resolve")


def test_a_cut_link_ends_the_trial_on_both_sides_within_the_time_out(bed, folder):
    options = ["--steps", 10**8, "--timeout", 30, "--format", "json", "--out", folder / "run"]
    driver = bed.start("run", "toy_reg", *TWO, *options)
    wait_for(
        lambda: any("timing" in log.read_text() for log in (folder / "run").glob("trials/*/*/rank1.jsonl"))
    )
    bed.do("link", "n1", "down")
    try:
        cut = time.monotonic()
        [case] = json.loads(driver.communicate(timeout=120)[0])["cases"]
        wait_for(lambda: not processes_naming(folder / "run"), seconds=cut + 30 - time.monotonic())
    finally:
        bed.do("link", "n1", "up")
    assert case["status"] == "failed"
    assert case["reason"].startswith("n1: it has been silent")


def test_killing_the_driver_leaves_nothing_on_any_host(bed, folder):
    driver = bed.start("run", "toy_reg", *TWO, "--seconds", 300, "--out", folder / "run")
    wait_for(
        lambda: any("timing" in log.read_text() for log in (folder / "run").glob("trials/*/*/rank1.jsonl"))
    )
    [leg] = (folder / "run" / "legs").iterdir()
    bed.do("on", "head", "kill", "-9", json.loads(leg.read_text())["pid"])
    driver.communicate(timeout=60)
    wait_for(lambda: not processes_naming(folder / "run"), seconds=20)


def test_a_folder_that_is_not_shared_or_a_missing_interface_is_refused_before_any_trial(
    bed, folder, untrained
):
    done = bed.trainmark("run", *untrained, *TWO, "--interface", "ib0", "--out", folder / "run", code=2)
    assert "no interface ib0" in done.stderr
    bed.do("on", "n1", "mount", "-t", "tmpfs", "none", folder)
    try:
        done = bed.trainmark("run", *untrained, *TWO, "--out", folder / "run", code=2)
    finally:
        bed.do("on", "n1", "umount", folder)
    assert "n1: " in done.stderr
    assert "a file system that the hosts share" in done.stderr
    assert not (folder / "run").exists()


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_other_frameworks_train_across_hosts(bed, folder, framework):
    [case] = bed.json("run", "lenet", *TWO, "--framework", framework, "--out", folder / "run")["cases"]
    distributed = case["evidence"]["distributed"]
    assert [member["hostname"] for member in distributed["members"]] == ["n2", "n1"]
    assert distributed["parameters_equal"] is True
    assert case["transports"] == [{"jax": "Gloo/Socket", "tensorflow": "gRPC/Socket"}[framework]]


def test_a_layout_across_hosts_computes_the_model_of_one_rank(bed, folder):
    options = ["run", "llama8b", *TINY, "--hosts", "n1:2,n2:2", "--steps", 6, "--rounds", 1, "--keep-weights"]
    # Steps this large use up the warm-up's time at once, so that both runs take equally many.
    options += ["--global-batch", 16, "--sequence", 512]
    alone, spread = (
        bed.json(*options, *layout, "--out", folder / name)["cases"][0]
        for name, layout in (
            ("alone", ["--ranks", 1]),
            ("spread", ["--ranks", 2, "--ranks-per-node", 1, "--tp", 2]),
        )
    )
    assert spread["hosts"] == ["n1", "n2"]
    losses = [case["evidence"]["trained"]["parts"][0]["curve"] for case in (alone, spread)]
    assert dict(losses[1]) == pytest.approx(dict(losses[0]), rel=1e-5)
    ours, theirs = (numpy.load(next((folder / name).rglob("weights.npz"))) for name in ("alone", "spread"))
    assert max(abs(ours[name] - theirs[name]).mean() for name in ours) < 1e-5
