"""Runs an external command as one process of a trial. The driver reads the rate from its output."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from typing import Callable

from ..agent.processes import exit_like_child
from ..protocol import BadInputError, Execution, RankInfo, RankPlacement, Rendezvous, Spec
from ..status import Phase
from .control_plane import TcpControlPlane, reserve_port

_VISIBLE = {"cuda": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "xpu": ("ZE_AFFINITY_MASK",)}
_SLURM_TASK_VARIABLES = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_STEP_NUM_TASKS",
)


def _devices(spec: Spec, placement: RankPlacement) -> dict[str, str]:
    """Return the environment variables that choose the command's devices.

    A single process sees only its own device. Ranks see all devices, and choose one by LOCAL_RANK.
    """
    if spec.device == "cpu":
        return dict.fromkeys(_VISIBLE["cuda"], "")
    names = _VISIBLE.get(spec.device, ()) if spec.ranks == 1 else ()
    for name in names:
        if entries := os.environ.get(name):
            return {name: entries.split(",")[placement.device_index].strip()}
    return {name: str(placement.device_index) for name in names[-1:]}


def torchrun_variables(
    spec: Spec, placement: RankPlacement, control_plane: TcpControlPlane | None, held: contextlib.ExitStack
) -> dict[str, str]:
    """Return the environment variables that torchrun would set. Each copy gets a world of size 1.

    MASTER_PORT stays reserved for as long as the control plane and `held` are open.
    """
    if control_plane and spec.ranks > 1:
        hosts, rank = control_plane.gather(placement.host), placement.process
        address, _, port = control_plane.hold_ports()[0].rpartition(":")
    else:
        hosts, rank, address = [placement.host], 0, "127.0.0.1"
        port = str(held.enter_context(reserve_port(address)).getsockname()[1])
    variables = {
        "RANK": rank,
        "WORLD_SIZE": len(hosts),
        "LOCAL_RANK": hosts[:rank].count(placement.host),
        "LOCAL_WORLD_SIZE": hosts.count(placement.host),
        "GROUP_RANK": list(dict.fromkeys(hosts)).index(placement.host),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in variables.items()}


def _inherited_environment(starts_ranks: bool) -> dict[str, str]:
    """Return this process's environment without Slurm's variables for a task.

    Slurm's task is the driver or the agent. A script that took its rank from those would train alone.
    """
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_SLURM_TASK_VARIABLES)
    }
    if starts_ranks and "SLURM_JOB_CPUS_PER_NODE" in environment:
        # Open MPI takes its slots from here, and its daemons are steps beside the agents'.
        environment.update(SLURM_TASKS_PER_NODE=environment["SLURM_JOB_CPUS_PER_NODE"], SLURM_OVERLAP="1")
    return environment


def command_environment(spec: Spec, placement: RankPlacement) -> dict[str, str]:
    """Return the environment of a command or a script, with its devices and threads but not its rank."""
    assert spec.command
    return {
        **_inherited_environment(spec.command.starts_ranks),
        **_devices(spec, placement),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
        "OMP_NUM_THREADS": str(placement.threads),
    }


def _execute(words: list[str], folder: str, environment: dict[str, str]) -> None:
    if not os.path.isdir(folder):
        raise BadInputError(f"its folder {folder} is not visible here")
    try:
        code = subprocess.call(words, cwd=folder, env=environment)
    except OSError as error:
        raise BadInputError(f"{words[0]} cannot be started: {error.strerror}") from error
    if code:
        exit_like_child(code)


def run_command(
    spec: Spec,
    placement: RankPlacement,
    rendezvous: Rendezvous | None,
    listener: int | None,
    emit: Callable[..., None],
) -> Execution:
    """Run the spec's external command for one process, and return when and where it ran.

    If the command fails, this process exits in the same way.
    """
    command = spec.command
    assert command
    launches_many_ranks = command.starts_ranks and spec.ranks > 1
    environment = command_environment(spec, placement)
    if not launches_many_ranks:  # ranks that share one output would write into each other's lines
        environment.setdefault("PYTHONUNBUFFERED", "1")
    emit("phase", phase=Phase.RENDEZVOUS)
    control_plane = (
        TcpControlPlane(placement.process, spec.processes, rendezvous, listener) if rendezvous else None
    )
    if placement.cpus and hasattr(os, "sched_setaffinity") and not launches_many_ranks:
        os.sched_setaffinity(0, placement.cpus)
    words = [os.path.expanduser(word.replace("{python}", sys.executable)) for word in command.words]
    with contextlib.ExitStack() as held:
        if not command.starts_ranks:
            environment.update(torchrun_variables(spec, placement, control_plane, held))
        if control_plane:
            control_plane.gather(None)
        emit("phase", phase=Phase.RUNNING)
        start = time.time()
        # If the command starts the ranks, the other processes only wait, so that their hosts are monitored.
        if not (launches_many_ranks and placement.process):
            _execute(words, command.folder, environment)
    if control_plane and launches_many_ranks:
        control_plane.gather(None)
    device, address = command.devices[placement.device_index]
    member = RankInfo(placement.process, placement.host, device, socket.gethostname(), address)
    return Execution(member, words, placement.threads, (start, time.time()))
