"""The commands that start an agent on a host, with its standard input and output piped to the driver."""

import os
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trainmark.launch.agents.slurm_step import TASK_COMMAND
from trainmark.plan.options.hostlist import fold
from trainmark.schedulers import slurm

# How much input may be on its way at once. MPICH's launcher aborts when 64 KiB wait for a process, and that
# of Open MPI 5 can lose input when 4 KiB do. As JSON, a part can be twice as long.
PART_BYTES, _MPIRUN_PART_BYTES = 1 << 14, 1536
MORE = "trainmark-more"
# The script comes first on standard input, so no user's text passes through a login shell or shows in `ps`.
# It comes in parts that each end in a zero byte. The shell asks for each next part, until one is empty.
_READ_SCRIPT = (
    'tm_script=; while LC_ALL=C IFS= read -r -d "" tm_part || exit; [ -n "$tm_part" ]; '
    f'do tm_script+=$tm_part; echo {MORE}; done; eval "$tm_script"'
)
_SHELL = ["bash", "-c", _READ_SCRIPT]
# The agent is not an MPI rank. With these variables, each of its processes would act as rank 0 of 1, and none
# could start another mpirun. The script restores the user's settings.
_UNSET_MPI_VARIABLES = "unset ${!OMPI_*} ${!PMI_*} ${!PMIX_*} ${!PRTE_*} ${!MPI_LOCAL*}"
# A job's per-task settings. They must not limit the agent's step, which uses the whole node.
_PER_TASK_VARIABLES = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_TASKS_PER_NODE",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TRES",
    "SLURM_GPUS_HET_GROUP_",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND",
    "SLURM_GPU_BIND",
    "SLURM_CPU_BIND",
    "SLURM_LABELIO",
    "SLURM_UNBUFFEREDIO",
    "SLURM_DISTRIBUTION",
    "SLURM_HINT",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_MEM_BIND",
)


@dataclass(frozen=True)
class Launch:
    """A launcher's command and environment, and whether it forwards that environment to the host."""

    command: list[str]
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    carries_environment: bool = True
    part_bytes: int = PART_BYTES


Launcher = Callable[[str, Sequence[str], int], Launch]


def _local(host: str, options: Sequence[str], timeout_seconds: int) -> Launch:
    return Launch(_SHELL)


def _remote_shell(program: str) -> Launcher:
    def launch(host: str, options: Sequence[str], timeout_seconds: int) -> Launch:
        # The site's options come first, since ssh takes the first value that it is given.
        flags = ["-T", "-x", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={timeout_seconds}"]
        return Launch(
            [program, *options, *flags, host, f"exec {shlex.join(_SHELL)}"], carries_environment=False
        )

    return launch


def _slurm_tasks(hosts: Sequence[str], options: Sequence[str], command: Sequence[str]) -> Launch | None:
    """Return the srun that runs a command once on each host, with all of the job's cores and GPUs there.

    Returns None if one step cannot do that, because hosts of one component have unequal numbers of GPUs.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_PER_TASK_VARIABLES) and name != "SLURM_GPUS"
    }
    by_component: dict[slurm.Component, list[str]] = {}
    for host in hosts:
        by_component.setdefault(slurm.component_of(host), []).append(host)
    words: list[str] = []
    for component, members in sorted(by_component.items(), key=lambda item: item[0].het_group or 0):
        count = len(members)
        words += [":", *([] if component.het_group is None else [f"--het-group={component.het_group}"])]
        words += [
            f"--nodes={count}",
            f"--ntasks={count}",
            "--ntasks-per-node=1",
            f"--nodelist={fold(members)}",
        ]
        words += [
            "--overlap",
            "--whole",
            "--cpu-bind=none",
            "--mpi=none",
            "--export=ALL",
            "--job-name=trainmark",
        ]
        gpus, *others = {slurm.gpus_to_ask_for(component.job_id).get(host) for host in members}
        if others:
            return None
        if gpus:
            words.append(f"--gpus-per-node={gpus}" if count > 1 else f"--gpus={gpus}")
            environment.pop("SLURM_GPUS_PER_NODE", None)
        words += [*options, *command]
    return Launch(["srun", *words[1:]], environment)


def _srun(host: str, options: Sequence[str], timeout_seconds: int) -> Launch:
    launch = _slurm_tasks([host], options, _SHELL)
    assert launch
    return launch


def shared_step(hosts: Sequence[str], options: Sequence[str]) -> Launch | None:
    """Return the srun of a `SharedStep` on these hosts, or None if they cannot share one."""
    # The step outlives the end of any one task or node.
    lasting = ["--input=none", "--kill-on-bad-exit=0", "--wait=0", "--no-kill"]
    return _slurm_tasks(hosts, [*lasting, *options], [*TASK_COMMAND, *_SHELL])


def _mpirun(host: str, options: Sequence[str], timeout_seconds: int) -> Launch:
    defaults = {"SLURM_OVERLAP": "1"}  # each mpirun starts its own daemons
    if os.getuid() == 0:
        defaults.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    # A user's mpiruns of Open MPI 4 share one session folder, which one can remove as another creates it.
    if os.access(base := os.environ.get("OMPI_MCA_orte_tmpdir_base", "/tmp"), os.W_OK):  # noqa: SIM112
        defaults["OMPI_MCA_orte_top_session_dir"] = f"{base}/ompi.{secrets.token_hex(6)}"
    if "OAR_JOB_ID" in os.environ:
        defaults.update(
            OMPI_MCA_plm_rsh_agent="oarsh", PRTE_MCA_plm_ssh_agent="oarsh", HYDRA_LAUNCHER_EXEC="oarsh"
        )
    # Open MPI would bind the agent, and so every rank, to one core.
    command = ["mpirun", *options, "-n", "1", "-host", host, "--bind-to", "none"]
    command += ["bash", "-c", f"{_UNSET_MPI_VARIABLES}; {_READ_SCRIPT}"]
    return Launch(
        command, {**defaults, **os.environ}, carries_environment=False, part_bytes=_MPIRUN_PART_BYTES
    )


LAUNCHERS: dict[str, Launcher] = {
    "local": _local,
    "ssh": _remote_shell("ssh"),
    "oarsh": _remote_shell("oarsh"),
    "srun": _srun,
    "mpirun": _mpirun,
}
