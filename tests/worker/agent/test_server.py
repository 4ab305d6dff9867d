import subprocess
import sys

# Each agent loses its input and gets a burst of signals, as when a driver with several threads is killed.
AGENTS_UNDER_SIGNALS = """
import os, pathlib, signal, sys, time, types
from trainmark.worker.agent import server

server.preload = lambda: True
server.Installation = lambda: types.SimpleNamespace(changes=dict)
for number in range(100):
    folder = pathlib.Path(sys.argv[1], f"trainmark-0123456789abcdef-01234567-0123456789ab-{number:08x}")
    folder.mkdir()
    (requests, asking), (messages, answering) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            os.dup2(requests, 0), os.dup2(answering, 1), os.close(asking)
            agent = server.Agent()
            agent._scratch_folders.add(str(folder))
            agent.serve()
        finally:
            os._exit(0)
    while b"ready" not in os.read(messages, 4096):
        pass
    os.close(asking)
    for _ in range(30):
        os.kill(pid, signal.SIGTERM)
        until = time.perf_counter() + number * 1e-6
        while time.perf_counter() < until:
            pass
    os.waitpid(pid, 0)
"""


def test_no_burst_of_signals_cuts_an_agents_clean_up_short(tmp_path):
    command = [sys.executable, "-c", AGENTS_UNDER_SIGNALS, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])
