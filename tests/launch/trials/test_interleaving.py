"""Real comparisons, whose workloads write down what they do."""

import itertools
import json
import os
import signal
import time

import psutil
import pytest
from commands import TINY, in_process, processes_naming, run_json, start, wait_for, write_workload

from trainmark.launch.trials.interleaving import turn_order

TWO_CASES = [*TINY, "--batch", "4,8", "--rounds", 1]
# Its thread never blocks for long, as a spinning thread pool or a read-ahead would not.
JOURNAL = """
def note(self, what):
    os.write(self.journal, f"{self.batch} {what}\\n".encode())

def work_in_background(self):
    while True:
        self.note("thread")
        time.sleep(0.0005)

def build(self):
    import threading
    super().build()
    self.journal = os.open(__file__ + ".journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    threading.Thread(target=self.work_in_background, daemon=True).start()

def step(self, batch, trainer):
    time.sleep(0.02)
    self.note("step")
    return super().step(batch, trainer)
"""


def windows(report):
    return [case["evidence"]["window"] for case in report["cases"]]


def test_turns_go_forwards_and_backwards():
    assert turn_order(2, 4) == [0, 1, 1, 0, 0, 1, 1, 0]
    assert turn_order(3, 2) == [0, 1, 2, 2, 1, 0]


def test_cases_take_turns_and_a_waiting_one_does_nothing(tmp_path):
    workload = write_workload(tmp_path, "journal", JOURNAL)
    report = run_json("run", workload, *TWO_CASES, "--steps", 24, "--out", tmp_path / "run")
    [comparison] = report["comparisons"]
    assert (comparison["interleaved_pairs"], comparison["whole_window_reasons"]) == (1, [])
    assert [(window["steps"], window["slices"]) for window in windows(report)] == [(24, 8)] * 2
    for case, window in zip(report["cases"], windows(report), strict=True):
        [part] = case["evidence"]["trained"]["parts"]
        assert (part["timed_updates"], part["updates_outside_slices"]) == (24, window["untimed_steps"])
    assert "were interleaved" in in_process("report", tmp_path / "run", "--full").stdout

    lines = [line.split() for line in (tmp_path / "journal.py.journal").read_text().splitlines()]
    steps = [(index, case) for index, (case, what) in enumerate(lines) if what == "step"]
    turns = [[index for index, _ in run] for _, run in itertools.groupby(steps, lambda step: step[1])]
    # Two warm-ups, A BB AA ... A, and then B's last step; A's follows its last slice.
    assert len(turns) == 2 + 9 + 1
    for turn in turns:
        assert len({case for case, _ in lines[turn[0] : turn[-1] + 1]}) == 1
    assert sum(what == "thread" for _, what in lines) > len(steps)
    assert not processes_naming(tmp_path)


@pytest.mark.system
def test_the_loss_at_equal_steps_is_that_of_a_whole_window(tmp_path):
    losses = []
    for number, options in enumerate([[], ["--no-interleave"]]):
        report = run_json(
            "run", "lenet", *TWO_CASES, "--steps", 60, *options, "--out", tmp_path / str(number)
        )
        assert report["comparisons"][0]["interleaved_pairs"] == 1 - number
        losses.append([case["evidence"]["trained"]["parts"][0]["loss_at_steps"] for case in report["cases"]])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


@pytest.mark.system
def test_stacks_and_ranks_take_turns_and_a_wait_is_no_time_out(tmp_path):
    slow_start = "def build(self):\n    time.sleep(4)\n    super().build()"
    workload = write_workload(tmp_path, "slow_start", slow_start)
    (tmp_path / "site.toml").write_text("[stacks.a]\n[stacks.b]\nenvironment = { UNUSED = '1' }\n")
    options = ["--site", tmp_path / "site.toml", "--stack", "a,b", "--ranks", "1,2", "--timeout", 14]
    report = run_json(
        "run", workload, *TINY, *options, "--rounds", 1, "--steps", 60, "--out", tmp_path / "run"
    )
    assert [comparison["interleaved_pairs"] for comparison in report["comparisons"]] == [1] * 4
    assert len({window["slices"] for window in windows(report)}) == 1


@pytest.mark.system
def test_peak_memory_stays_each_cases_own(tmp_path):
    hoarder = "def build(self):\n    super().build()\n    self.hoard = b'x' * (2**28 * (self.batch == 8))"
    workload = write_workload(tmp_path, "hoarder", hoarder)
    report = run_json("run", workload, *TWO_CASES, "--steps", 60, "--out", tmp_path / "run")
    small, large = (case["metrics"]["peak_memory_bytes"]["value"] for case in report["cases"])
    assert report["comparisons"][0]["interleaved_pairs"] == 1
    assert large - small == pytest.approx(2**28, rel=0.1)


EXCLUSIVE = """
def build(self):
    import fcntl
    super().build()
    self.claim = open(__file__)
    try:
        fcntl.flock(self.claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
"""
OUT_OF_MEMORY = EXCLUSIVE.replace("CUDA-capable device(s) is/are busy or unavailable", "out of memory")
SLOW_TO_REFILL = """
def batches(self):
    class Stream:
        def __iter__(self): return self
        def __next__(stream): return torch.randn(self.batch, 16)
        def settle(self): time.sleep(0.05)
    return Stream()
"""


@pytest.mark.system
@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ("pass", ["--no-interleave"], "--no-interleave was given"),
        ("pass", ["--steps", 4], "too few steps"),
        (EXCLUSIVE, ["--steps", 60], "the GPU is in exclusive mode"),
        (OUT_OF_MEMORY, ["--steps", 60], "do not fit in memory together"),
        (SLOW_TO_REFILL, ["--steps", 60], "pausing its streamed input"),
    ],
    ids=["asked for", "few steps", "exclusive", "out of memory", "stream"],
)
def test_cases_that_cannot_take_turns_get_whole_windows_and_the_report_says_why(
    tmp_path, changes, options, reason
):
    workload = write_workload(tmp_path, "own", changes)
    report = run_json("run", workload, *TWO_CASES, "--rounds", 3, *options, "--out", tmp_path / "run")
    [comparison] = report["comparisons"]
    assert (comparison["pairs"], comparison["interleaved_pairs"]) == (3, 0)
    assert all(reason in given for given in comparison["whole_window_reasons"])
    assert reason in " ".join(in_process("report", tmp_path / "run", "--full").stdout.split())


@pytest.mark.system
def test_a_case_that_crashes_in_its_turn_fails_alone_and_is_not_tried_again(tmp_path):
    crash = """
    def step(self, batch, trainer):
        time.sleep(0.02)
        if self.batch == 8 and self.steps == 20 and not os.path.exists(__file__ + ".crashed"):
            open(__file__ + ".crashed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(batch, trainer)
    """
    arguments = [write_workload(tmp_path, "crash", crash), *TINY, "--batch", "2,4,8", "--rounds", 1]
    report = run_json("run", *arguments, "--steps", 30, "--out", tmp_path / "run", code=1)
    assert [case["status"] for case in report["cases"]] == ["ok", "ok", "failed"]
    assert "SIGKILL while timing" in report["cases"][2]["reason"]
    assert report["comparisons"][0]["interleaved_pairs"] == 1


@pytest.mark.system
def test_frozen_trials_end_with_a_killed_driver_and_the_next_job_makes_progress(tmp_path):
    workload = write_workload(tmp_path, "own")
    driver = start("run", workload, *TWO_CASES, "--seconds", 2, "--out", tmp_path / "run")

    def is_frozen():
        children = psutil.Process(driver.pid).children(recursive=True)
        return any(psutil.pid_exists(child.pid) and child.status() == "stopped" for child in children)

    wait_for(lambda: [*tmp_path.glob("run/trials/*/001/rank0.jsonl")] and is_frozen())
    driver.kill()
    driver.communicate()
    wait_for(lambda: not processes_naming(tmp_path), 30)

    job = {"TRAINMARK_DEADLINE": str(int(time.time()) + 3600)}
    [comparison] = run_json("run", "--resume", tmp_path / "run", env=job)["comparisons"]
    assert comparison["whole_window_reasons"] == ["an earlier start ended during this round"]


ASKS_TO_BE_STOPPED = """
def step(self, batch, trainer):
    time.sleep(0.02)
    if self.steps == 20 and not os.path.exists(__file__ + ".stopped"):
        with open(__file__ + ".pid", "w") as file:
            print(os.getpid(), file=file)
        while not os.path.exists(__file__ + ".stopped"):
            time.sleep(0.01)
    return super().step(batch, trainer)
"""


@pytest.mark.system
@pytest.mark.parametrize(("batches", "stops_all"), [("8", True), ("8", False), ("4,8", True)])
def test_a_suspended_round_is_run_again(tmp_path, batches, stops_all):
    workload, pid_file = write_workload(tmp_path, "own", ASKS_TO_BE_STOPPED), tmp_path / "own.py.pid"
    options = ["--batch", batches, "--rounds", 1, "--steps", 30, "--format", "json"]
    driver = start("run", workload, *TINY, *options, "--out", tmp_path / "run")
    wait_for(lambda: pid_file.exists() and pid_file.read_text())
    everyone = [driver.pid, *(child.pid for child in psutil.Process(driver.pid).children(recursive=True))]
    stopped = everyone if stops_all else [int(pid_file.read_text())]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    (tmp_path / "own.py.stopped").touch()
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(driver.pid).wait(3)
    for pid in stopped:
        os.kill(pid, signal.SIGCONT)
    output, progress = driver.communicate()
    report = json.loads(output)
    assert driver.returncode == 0
    assert "and is run again" in progress
    [finding] = [finding for finding in report["findings"] if finding["kind"] == "suspended"]
    assert finding["cases"] == [case["id"] for case in report["cases"]]
    assert all(window["step_times"]["max"] < 3 for window in windows(report))


@pytest.mark.system
def test_a_case_that_is_always_suspended_fails(tmp_path):
    always = """
    def step(self, batch, trainer):
        if self.steps == 3:
            subprocess.run(["sh", "-c", "kill -STOP $PPID; sleep 2; kill -CONT $PPID"])
        return super().step(batch, trainer)
    """
    arguments = [write_workload(tmp_path, "own", always), *TINY, "--rounds", 1, "--out", tmp_path / "run"]
    [case] = run_json("run", *arguments, code=1)["cases"]
    assert case["status"] == "failed"
    assert "suspended in each of 3 tries" in case["reason"]


@pytest.mark.system
def test_stalls_are_found_and_fail_a_check_of_the_step_times(tmp_path):
    stalling = """
    def step(self, batch, trainer):
        time.sleep(1.2 if self.steps % 20 == 19 and os.environ.get("STALLS") else 0.01)
        return super().step(batch, trainer)
    """
    arguments = ["run", write_workload(tmp_path, "own", stalling), *TINY, "--rounds", 1, "--steps", 20]
    run_json(*arguments, "--out", tmp_path / "good")
    report = run_json(*arguments, "--out", tmp_path / "bad", env={"STALLS": "1"})
    [case] = report["cases"]
    assert case["metrics"]["step_seconds_p99"]["value"] >= 1.2 > case["metrics"]["step_seconds_p50"]["value"]
    assert case["rate"]["value"] < 20 * 8 / 1.2
    assert "stalls" in [finding["kind"] for finding in report["findings"]]
    reference = in_process("reference", tmp_path / "good", "--metric", "step_seconds_p99")
    (tmp_path / "reference.toml").write_text(reference.stdout)
    checked = in_process("check", tmp_path / "bad", "--reference", tmp_path / "reference.toml")
    assert (checked.returncode, "step_seconds_p99" in checked.stdout) == (1, True), checked.stderr
