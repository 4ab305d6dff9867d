"""The fork server. One runs in each stack on each host, and starts, relays and ends its processes.

Requests:
    listen {address, port} hold a port for the next worker group's rendezvous; answered by `listening`.
                           With `shaped`, the port and the group are in a private network of slow links
    start {members}        start a worker group. With a `group` number, it runs beside others and takes turns
                           with them, and all requests and messages about it carry that number
    pause {freeze}         the group waits for its turn; with `freeze`, stop its processes meanwhile
    turn {answer}          let the group go on; `is_slice` says that it now times a slice
    ping {patience}        exit if no other request comes within this many seconds: the connection is lost
    part {text}            a piece of a long request, whose last piece ends the line; answered by `more`
    stop {dump}            kill the group; with `dump`, first log the stack trace of each process

Messages:
    hello                  sent at once
    ready                  the imports are done; it lists what is `installed` in the stack
    listening              the answer to `listen`
    (any event), exit      each event of a process, and its exit, with its `process` number
    suspended              the host, the job or a process was stopped for so many `seconds`
    alive                  sent each second while a group runs
    use                    recent CPU and GPU utilisation, sent now and then during a trial
    idle                   no process of the group is left; it lists what is `installed` if that may
                           have changed

When its input closes, the agent kills all that it started.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import os
import select
import signal
import socket
import sys
import time
import traceback
from typing import Any, Callable, NoReturn

from .. import tasks
from ..host import scratch
from ..host.link_shaping import ShapedNetwork, make_network
from ..host.load import LoadWatch, count_oom_kills
from ..protocol import MARK, Spec, UnsupportedError, without_later_fields
from ..status import Status
from ..telemetry.sampler import parse_sample, sample_for_ever
from . import processes
from .group import Child, Group, Lines
from .installation import Installation
from .preload import preload

_DUMP_SECONDS = 0.3
_POLL_SECONDS = 0.25
_MIN_SUSPENSION_SECONDS = 1.0


class Agent:
    """Serves the driver's requests on standard input. The request `NAME` calls the method `_NAME`."""

    def __init__(self) -> None:
        # Whatever a library prints or reads must stay off the driver's channel.
        self._requests, self._out = Lines(os.dup(0)), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._groups: dict[int | None, Group] = {}
        self._listener: socket.socket | None = None
        self._network: ShapedNetwork | None = None
        self._forks = False
        self._scratch_folders: set[str] = set()  # that its tasks may have left
        self._partial_request = ""
        self._installation = Installation()
        self._wake_fds = os.pipe()
        self._heartbeat_timeout_seconds = math.inf
        self._last_request_time = self._last_message_time = time.monotonic()

    def serve(self) -> None:
        """Handle requests until the input closes or the heartbeat times out, then kill all descendants."""
        self._send({"event": "hello"})
        processes.adopt_orphans()
        processes.signal_when_parent_dies(signal.SIGTERM)
        installed = self._installation.changes()
        self._forks = preload()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        os.set_blocking(self._wake_fds[1], False)
        signal.set_wakeup_fd(self._wake_fds[1], warn_on_full_buffer=False)
        try:
            with contextlib.suppress(BrokenPipeError), processes.exiting_on_signal():
                self._send(
                    {
                        "event": "ready",
                        "forks": self._forks,
                        "takes_turns": True,
                        "takes_parts": True,
                        **installed,
                    }
                )
                while (
                    not self._requests.closed
                    and time.monotonic() - self._last_request_time < self._heartbeat_timeout_seconds
                ):
                    self._poll()
        finally:
            self._stop(dump=False)
            processes.sweep()
            scratch.remove(self._scratch_folders)

    def _send(self, message: dict[str, Any]) -> None:
        data = f"\n{MARK}{json.dumps(message)}\n".encode()
        self._last_message_time = time.monotonic()
        while data:
            data = data[os.write(self._out, data) :]

    def _tell(self, group: Group, message: dict[str, Any]) -> None:
        self._send(message if group.key is None else {**message, "group": group.key})

    def _wait(self) -> list[Any]:
        """Wait briefly for a pipe, and return the readable ones. Report it if the agent was suspended."""
        pipes = [pipe for group in self._groups.values() for pipe in group.pipes if not pipe.closed]
        watched: list[Any] = [self._requests, self._wake_fds[0], *pipes]
        start, wall_start = time.monotonic(), time.time()
        ready = select.select(watched, [], [], _POLL_SECONDS)[0]
        # A laptop's monotonic clock stands still while it sleeps.
        late = max(time.monotonic() - start, time.time() - wall_start) - _POLL_SECONDS
        if late > _MIN_SUSPENSION_SECONDS:
            self._last_request_time = time.monotonic()
            for group in self._groups.values():
                self._tell(group, {"event": "suspended", "seconds": late})
        return ready

    def _poll(self) -> None:
        ready = self._wait()
        if self._wake_fds[0] in ready:
            os.read(self._wake_fds[0], 4096)
        for group in list(self._groups.values()):
            for child in group.children.values():
                if child.events in ready:
                    self._relay(group, child)
            if group.samples and group.samples in ready:
                group.load.samples += map(parse_sample, group.samples.read())
                if use := group.load.recent_use():
                    self._tell(group, {"event": "use", "use": use})
            self._reap(group)
        if self._groups and time.monotonic() - self._last_message_time >= 1:
            self._send({"event": "alive"})
        if select.select([self._requests], [], [], 0)[0]:
            self._last_request_time = time.monotonic()
            for request in self._requests.read():
                self._handle(**request)

    def _handle(self, request: str, **fields: Any) -> None:
        getattr(self, f"_{request}")(**fields)

    def _part(self, text: str) -> None:
        self._partial_request += text
        self._send({"event": "more"})
        if text.endswith("\n"):
            request, self._partial_request = json.loads(self._partial_request), ""
            self._handle(**request)

    def _relay(self, group: Group, child: Child) -> None:
        for event in child.events.read():
            if event["event"] == "result":
                group.load.note_result(event["value"])
            self._tell(group, {**event, "process": child.process})

    def _ping(self, patience: float) -> None:
        self._heartbeat_timeout_seconds = patience

    def _release_network(self) -> None:
        for resource in (self._listener, self._network):
            if resource:
                resource.close()
        self._listener = self._network = None

    def _listen(
        self, address: str, port: int, shaped: dict[str, Any] | None = None, group: int | None = None
    ) -> None:
        self._release_network()
        listening = {"event": "listening", **({} if group is None else {"group": group})}
        try:
            if shaped:
                self._network, self._listener = make_network(**shaped)
            else:
                self._listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
        except UnsupportedError as error:
            self._send({**listening, "error": str(error), "status": Status.UNSUPPORTED})
            return
        except OSError as error:
            self._send({**listening, "error": f"cannot listen on {address}:{port}: {error.strerror}"})
            return
        self._send({**listening, "port": self._listener.getsockname()[1]})

    def _start(self, members: list[dict[str, Any]], group: int | None = None) -> None:
        members = [{**entry, "arguments": without_later_fields(entry["arguments"])} for entry in members]
        self._scratch_folders.update(scratch.named_in(members[0]["arguments"]))
        load = LoadWatch(members[0]["arguments"].get("seat", {}).get("process", 0))
        self._groups[group] = started = Group(group, load, count_oom_kills())
        for member in members:
            read_fd, write_fd = (None, None) if group is None else os.pipe()
            pid, events = self._fork(functools.partial(self._run_task, member, read_fd, write_fd))
            started.children[pid] = Child(member["process"], events, write_fd)
            if read_fd is not None:
                os.close(read_fd)
        self._release_network()
        if members[0]["task"] == "trial":
            spec = Spec.from_json(members[0]["arguments"]["spec"])
            started.sampler_pid, started.samples = self._fork(
                functools.partial(sample_for_ever, [*started.children], spec)
            )

    def _pause(self, group: int, freeze: bool) -> None:
        if paused := self._groups.get(group):
            paused.freeze(freeze)
            paused.load.pause([*paused.children])

    def _turn(self, group: int, is_slice: bool, answer: dict[str, Any]) -> None:
        if resumed := self._groups.get(group):
            resumed.load.resume([*resumed.children], is_slice)
            resumed.give_turn(answer)

    def _fork(self, target: Callable[[int], None]) -> tuple[int, Lines]:
        """Run `target` in a child, with the write end of a pipe. Return the pid and the read end."""
        read_fd, write_fd = os.pipe()
        pid = processes.fork()
        if pid == 0:
            try:
                os.close(read_fd)
                self._detach()
                target(write_fd)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(write_fd)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # on both sides of the fork, so that neither has to wait
        return pid, Lines(read_fd)

    def _detach(self) -> None:
        """In a new child, leave the agent's process group, signal handlers and pipes."""
        os.setpgid(0, 0)
        processes.signal_when_parent_dies(signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for signal_number in (*processes.ENDING_SIGNALS, signal.SIGCHLD):
            signal.signal(signal_number, signal.SIG_DFL)
        siblings = [fd for group in self._groups.values() for fd in group.fds]
        for fd in (self._requests.fd, self._out, *self._wake_fds, *siblings):
            os.close(fd)

    def _run_task(
        self, member: dict[str, Any], turns_fd: int | None, agents_fd: int | None, events_fd: int
    ) -> NoReturn:
        processes.raise_oom_score()
        log = os.open(member["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if self._network:
            self._network.enter(member["process"])
        os.environ.update(member.get("environment", {}))
        arguments = member["arguments"]
        if turns_fd is not None and agents_fd is not None:
            os.close(agents_fd)
            os.set_inheritable(turns_fd, True)
            arguments = {**arguments, "turns_fd": turns_fd}
        if "rendezvous" in arguments:
            listener = self._listener.detach() if self._listener else None
            if listener is not None and member["process"] != 0:
                os.close(listener)
                listener = None
            if listener is not None:
                os.set_inheritable(listener, True)
            arguments = {**arguments, "listener": listener}
        if self._forks and not member.get("fresh"):
            tasks.perform(member["task"], arguments, events_fd)
        os.set_inheritable(events_fd, True)
        task_json = json.dumps([member["task"], arguments, events_fd])
        os.execv(sys.executable, [sys.executable, "-u", sys.argv[0], task_json])

    def _stop(self, dump: bool, group: int | None = None) -> None:
        pids = [pid for key, found in self._groups.items() if group in (None, key) for pid in found.children]
        if dump and pids:
            for pid in pids:
                os.kill(pid, signal.SIGQUIT)
            time.sleep(_DUMP_SECONDS)
        for pid in pids:
            processes.kill_group(pid)

    def _note_stop(self, group: Group, child: Child, status: int) -> None:
        """Report how long another program had stopped a process, when that process continues."""
        if os.WIFSTOPPED(status):
            child.stopped_at = None if group.is_frozen else time.monotonic()
        elif child.stopped_at is not None:
            seconds, child.stopped_at = time.monotonic() - child.stopped_at, None
            if seconds > _MIN_SUSPENSION_SECONDS:
                self._tell(group, {"event": "suspended", "seconds": seconds, "rank": child.process})

    def _reap(self, group: Group) -> None:
        """Report each child that has exited, and send `idle` after the group's last one."""
        for pid, child in list(group.children.items()):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                self._note_stop(group, child, status)
            elif changed:
                self._report_exit(group, pid, os.waitstatus_to_exitcode(status))
        if group.children:
            return
        del self._groups[group.key]
        if group.samples:
            processes.kill_group(group.sampler_pid)
            os.close(group.samples.fd)
        if not self._groups:
            processes.sweep()
        load = dataclasses.asdict(group.load.finish())
        self._tell(group, {"event": "idle", "load": load, **self._installation.changes()})

    def _report_exit(self, group: Group, pid: int, code: int) -> None:
        processes.kill_group(pid)
        child = group.children.pop(pid)
        while not child.events.closed and select.select([child.events], [], [], 0)[0]:
            self._relay(group, child)
        os.close(child.events.fd)
        if child.turns_fd is not None:
            os.close(child.turns_fd)
        oom = code == -signal.SIGKILL and count_oom_kills() > group.oom_kills
        self._tell(
            group, {"event": "exit", "time": time.time(), "process": child.process, "code": code, "oom": oom}
        )


def main() -> NoReturn:
    """Run the agent, or run one task if the command line gives one."""
    if len(sys.argv) > 1:
        tasks.perform(*json.loads(sys.argv[1]))
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the driver handles a scheduler's warning
    processes.fork_under_guard()
    Agent().serve()
    os._exit(0)  # unloading the framework would take a second
