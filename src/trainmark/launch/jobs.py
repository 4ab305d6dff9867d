"""A job is a set of processes that succeed or fail together. This starts, watches and ends them."""

import re
import selectors
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmark.launch.agents import Agent, describe_exit, last_line
from trainmark.worker.protocol import Load

# Importing a framework from a cold network file system can take minutes.
START_SECONDS = 300.0
_STOP_SECONDS = 10.0
# When one rank dies the others lose their connection, and may say so before its own end is known.
_KNOCK_ON = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|DistNetworkError|remote process exited"
)
_KNOCK_ON_SECONDS = 2.0
_PHASES = ("starting", "meeting", "building", "verifying", "warming up", "timing", "checking")


@dataclass(frozen=True)
class Failure:
    status: str
    reason: str


@dataclass
class Process:
    agent: Agent
    task: str
    arguments: dict[str, Any]
    log: Path
    environment: dict[str, str] = field(default_factory=dict)
    phase: str = "starting"
    result: Any = None
    ended: bool = False


class Job:
    def __init__(
        self,
        processes: Sequence[Process],
        timeout_seconds: float,
        address: str | None = None,
        on_event: Callable[[int, dict[str, Any]], None] = lambda process, event: None,
    ) -> None:
        """With an address, the first process's agent holds a port there for the others to meet at."""
        self.processes = processes
        self.agents = list(dict.fromkeys(process.agent for process in processes))
        self.failure: Failure | None = None
        self.loads: dict[str, Load] = {}
        self.done = False
        self.started = time.monotonic()
        self._timeout_seconds, self._address, self._on_event = timeout_seconds, address, on_event
        self._stage = "waiting"  # for agents; then "listening", "running" and "stopping"
        self._deadline = self.started + START_SECONDS
        self._busy: set[Agent] = set()
        for agent in self.agents:
            agent.start()

    def _name(self, numbers: Sequence[int]) -> str:
        hosts = ", ".join(dict.fromkeys(self.processes[number].agent.host for number in numbers))
        ranks = f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
        return f"{ranks} on {hosts}" if len(self.agents) > 1 else ranks

    def _start(self, port: int | None) -> None:
        meeting = {"rendezvous": {"address": self._address, "port": port}} if port else {}
        members: dict[Agent, list[dict[str, Any]]] = {agent: [] for agent in self.agents}
        for number, one in enumerate(self.processes):
            members[one.agent].append(
                {
                    "process": number,
                    "task": one.task,
                    "arguments": {**one.arguments, **meeting},
                    "log": str(one.log),
                    "environment": one.environment,
                }
            )
        for agent, own in members.items():
            agent.send("start", members=own)
        self._busy, self._stage = set(self.agents), "running"

    def _fail(self, failure: Failure, *, knock_on: bool = False, dump: bool = False) -> None:
        if self._stage == "stopping" or (self.failure and knock_on):
            return
        self.failure = failure
        if knock_on:
            self._deadline = min(self._deadline, time.monotonic() + _KNOCK_ON_SECONDS)
            return
        for agent in self._busy:
            agent.send("stop", dump=dump)
        self._stage, self._deadline = "stopping", time.monotonic() + _STOP_SECONDS

    def _process_failed(self, number: int, status: str, reason: str) -> None:
        who = f"{self._name([number])}: " if len(self.processes) > 1 and status != "unsupported" else ""
        self._fail(Failure(status, who + reason), knock_on=bool(who and _KNOCK_ON.search(reason)))

    def _exited(self, number: int, code: int, oom: bool) -> None:
        process = self.processes[number]
        if oom:
            self._process_failed(
                number, "oom", "the kernel killed it for want of memory; try a smaller --batch"
            )
        elif not process.ended:
            said = last_line(process.log) if code >= 0 or code == -signal.SIGABRT else ""
            said = "" if said.startswith("Extension modules:") else said
            self._process_failed(
                number, "failed", f"it {describe_exit(code)} while {process.phase}" + (said and f": {said}")
            )

    def handle(self, agent: Agent, message: dict[str, Any]) -> None:
        event = message["event"]
        if event == "listening" and self._stage == "listening":
            self._start(message["port"])
        elif event == "idle":
            self._busy.discard(agent)
            self.loads[agent.host] = Load(**message["load"])
        elif "process" in message:
            number = message.pop("process")
            process = self.processes[number]
            self._on_event(number, message)
            if event == "phase":
                process.phase = message["phase"]
            elif event == "result":
                process.result, process.ended = message["value"], True
            elif event == "error":
                process.ended = True
                self._process_failed(number, message["status"], message["reason"])
            elif event == "exit":
                self._exited(number, message["code"], message["oom"])

    def _time_out(self) -> None:
        waiting = [number for number, one in enumerate(self.processes) if not one.ended]
        phase = min(
            (self.processes[number].phase for number in waiting), key=_PHASES.index, default="checking"
        )
        behind = [number for number in waiting if self.processes[number].phase == phase]
        who = self._name(behind) if len(self.processes) > 1 and behind else "it"
        reason = (
            f"no result within the --timeout of {self._timeout_seconds:g} s: {who} did not finish {phase}"
        )
        self._fail(Failure("timeout", reason), dump=True)

    def advance(self) -> None:
        now = time.monotonic()
        if now > self._deadline:
            if self._stage == "running" and self.failure:
                self._fail(self.failure)
            elif self._stage == "running":
                self._time_out()
            else:
                for agent in self.agents:
                    if agent in self._busy or not agent.ready or self._stage == "listening":
                        agent.give_up("it did not answer in time")
        for agent in self.agents:
            if agent.lost and (agent in self._busy or self._stage in ("waiting", "listening")):
                self._busy.discard(agent)
                self._fail(Failure("failed", f"{agent.host}: {agent.lost}"))
        if self._stage == "waiting" and all(agent.ready for agent in self.agents):
            self.started = time.monotonic()
            self._deadline = self.started + self._timeout_seconds
            if self._address:
                self.agents[0].send("listen", address=self._address)
                self._stage = "listening"
            else:
                self._start(None)
        self.done = self._stage in ("running", "stopping") and not self._busy


def drive(jobs: Sequence[Job], tick: Callable[[], None]) -> None:
    """Run jobs that share no agent until all are done. `tick` may raise, to abandon them."""
    with selectors.DefaultSelector() as selector:
        for job in jobs:
            for agent in job.agents:
                if not agent.lost:
                    selector.register(agent.fileno(), selectors.EVENT_READ, (job, agent))
        while True:
            for job in jobs:
                if not job.done:
                    job.advance()
            if all(job.done for job in jobs):
                return
            tick()
            for key, _ in selector.select(0.25):
                job, agent = key.data
                for message in agent.receive():
                    job.handle(agent, message)
                if agent.lost:
                    selector.unregister(key.fd)
