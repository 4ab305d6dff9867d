"""Real runs from a program of the user's, which has its own signal handlers and has imported PyTorch."""

import json
import signal
import subprocess
import sys
import time

import pytest
from commands import processes_naming, read_json, write_workload

import trainmark

PROGRAM = """
import concurrent.futures, glob, json, os, signal, threading, time
import psutil, torch
import trainmark

def state():
    me = psutil.Process()
    handlers = [signal.getsignal(number) for number in sorted(signal.valid_signals())]
    return handlers, dict(os.environ), os.getcwd(), me.children(), me.num_fds(), torch.get_num_threads()

def press_ctrl_c():
    while not glob.glob("run/trials/*/*/ending.json"):
        time.sleep(0.005)
    os.kill(os.getpid(), signal.SIGINT)

torch.ones(64, 64) @ torch.ones(64, 64)
seen = {"heard": []}
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: seen["heard"].append(number))
before = state()
threading.Thread(target=press_ctrl_c, daemon=True).start()
try:
    trainmark.run("mine.py", batch=[4, 8], rounds=3, seconds=0.05, size="tiny", device="cpu", out="run")
except KeyboardInterrupt as interrupt:
    seen["message"] = str(interrupt)
seen["is_as_before"] = state() == before
stopped = trainmark.load("run")
seen["stopped"] = stopped.complete, [case.rates for case in stopped.cases]
os.write(2, b"resuming")
with concurrent.futures.ThreadPoolExecutor() as pool:
    result = pool.submit(trainmark.run, resume="run", progress=False).result()
seen["resumed"] = result.passed, [case.rates for case in result.cases]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    write_workload(folder, "mine")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return folder / "run", json.loads(done.stdout), done.stderr


def test_ctrl_c_raises_and_leaves_the_program_as_it_was(program):
    run, seen, _ = program
    assert seen["message"].endswith(f"Continue with: trainmark.run(resume={str(run)!r})")
    assert (seen["is_as_before"], seen["heard"], processes_naming(run)) == (True, [], [])


def test_a_thread_resumes_the_run_and_keeps_its_trials(program):
    run, seen, _ = program
    (was_complete, early), (passed, rates) = seen["stopped"], seen["resumed"]
    assert (was_complete, passed, [*map(len, rates)]) == (False, True, [3, 3])
    assert any(early)
    assert [whole[: len(part)] for part, whole in zip(early, rates, strict=True)] == early
    assert [case["rates"] for case in read_json("report", run)["cases"]] == rates
    assert (run / "report.html").exists()


def test_progress_goes_to_standard_error_unless_it_is_turned_off(program):
    loud, quiet = program[2].split("resuming")
    assert ("[1/6] round 1 mine" in loud, quiet) == (True, "")


@pytest.mark.thorough
def test_a_run_that_ends_early_for_another_cause_raises_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMARK_DEADLINE", str(int(time.time())))
    with pytest.raises(trainmark.StoppedError, match=r"Continue with: trainmark\.run\(resume="):
        trainmark.run(write_workload(tmp_path, "mine"), size="tiny", device="cpu", out=tmp_path / "run")
    assert not trainmark.load(tmp_path / "run").complete


def with_signals(setup, *names):
    code = f"""
import signal
from trainmark.launch.signals import deferred_signals
signal.signal(signal.SIGINT, signal.default_int_handler)
{setup}
with deferred_signals() as stop:
    for name in {names}:
        signal.raise_signal(getattr(signal, name))
    print(stop.cause, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return done.stdout.split(), done.returncode


def test_a_signal_waits_for_the_end_of_the_run_and_is_never_lost():
    assert with_signals("", "SIGINT", "SIGINT") == (["SIGINT"], -signal.SIGINT)
    assert with_signals("", "SIGINT", "SIGTERM") == (["SIGINT"], -signal.SIGTERM)


def test_signals_that_the_program_handles_or_ignores_do_not_stop_the_run():
    setup = (
        "signal.signal(signal.SIGUSR1, lambda *_: print('own')); signal.signal(signal.SIGINT, signal.SIG_IGN)"
    )
    assert with_signals(setup, "SIGUSR1", "SIGINT") == (["own", "None"], 0)
