"""Runs trials of scripts in forks of one process, so that the libraries are imported only once.

The plan, the spec, the worker's task and the verdict are the real ones. Only the agent is left out.
"""

import dataclasses
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"


@dataclass
class Outcome:
    case: object
    measurements: list
    checks: dict
    reason: str | None
    log: str

    @property
    def first(self):
        return self.measurements[0]


class Trials:
    def __init__(self, folder, *libraries, env=None, gpus=0):
        self._folder, self._gpus, self._count = folder, gpus, 0
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen(
            [sys.executable, __file__, *libraries], text=True, env=environment, **pipes
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.communicate()

    def run(self, script, steps=12, **options):
        from runs import plan_setup, platform

        from trainmark.analysis.verification import first_failure, verify
        from trainmark.launch.trials.specs import make_command, make_spec
        from trainmark.plan.options.layering import make_plan
        from trainmark.plan.scripts import with_script_fields
        from trainmark.store.records import parse
        from trainmark.worker.protocol import Measurement, RankPlacement

        self._count += 1
        folder = self._folder / str(self._count)
        folder.mkdir()
        options = {"script": str(SCRIPTS / script), "size": "tiny", "copies": 1, **options}
        options.update({"steps": steps} if steps else {})
        setup, plan = plan_setup(platform(gpus=self._gpus), **options), make_plan(options)
        [case] = setup.cases
        seats = [RankPlacement(rank, "n1", rank if self._gpus else 0) for rank in range(case.processes)]
        command = with_script_fields(make_command(case, plan, seats, setup.device, None), case, plan)
        command = dataclasses.replace(command, folder=str(folder))
        spec = dataclasses.replace(make_spec(case, setup, 0, None), command=command, warmup_seconds=0.0)
        request = [
            dataclasses.asdict(spec),
            [dataclasses.asdict(seat) for seat in seats],
            str(folder / "log"),
        ]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        events, log = json.loads(self._server.stdout.readline()), (folder / "log").read_text()
        if failed := [event for event in events if event and event["event"] != "result"]:
            return Outcome(case, [], {}, failed[0].get("reason", "it exited"), log)
        measurements = [parse(Measurement, event["value"]) for event in events]
        checks = verify(case, setup.device, measurements)
        return Outcome(case, measurements, checks, first_failure(checks), log)


def _fork(spec, seat, log, server):
    from trainmark.worker import tasks

    read_fd, write_fd = os.pipe()
    if pid := os.fork():
        os.close(write_fd)
        return pid, read_fd
    os.setpgid(0, 0)
    signal.alarm(300)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    arguments = {"spec": spec, "seat": seat}
    if spec["ranks"] * spec["copies"] > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        arguments["rendezvous"] = {"address": "127.0.0.1", "port": server.getsockname()[1]}
        arguments["listener"] = None if seat["process"] else server.detach()
    return tasks.perform("trial", arguments, write_fd)


def _last_events(spec, seats, log):
    """Return each process's last event. As under an agent, the first failure ends the others."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        pids, pipes = zip(*(_fork(spec, seat, log, server) for seat in seats), strict=True)
    last, output = {}, dict.fromkeys(pipes, b"")
    while len(last) < len(pipes) and all(event["event"] == "result" for event in last.values()):
        for pipe in select.select([pipe for pipe in pipes if pipe not in last], [], [])[0]:
            output[pipe] += (chunk := os.read(pipe, 1 << 16))
            if output[pipe].endswith(b"\n"):
                event = json.loads(output[pipe].splitlines()[-1])
                last.update({pipe: event} if event["event"] != "phase" or not chunk else {})
    for pid, pipe in zip(pids, pipes, strict=True):
        os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(pipe)
    return [last.get(pipe) for pipe in pipes]


if __name__ == "__main__":
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for library in ("torch", "torch._dynamo", "trainmark.worker.script.session", *sys.argv[1:]):
        importlib.import_module(library)
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    for line in sys.stdin:
        print(json.dumps(_last_events(*json.loads(line))), flush=True)
    os._exit(0)  # unloading the libraries takes seconds
