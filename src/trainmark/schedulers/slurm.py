"""Slurm, with or without accounting."""

import re
import time
from collections.abc import Mapping
from pathlib import Path

from trainmark.plan.hosts import parse_hosts
from trainmark.plan.site import JobOptions
from trainmark.schedulers import base
from trainmark.schedulers.base import Allocation, JobState

PROGRAM = "sbatch"
CARRIES_ENVIRONMENT = True

_PENDING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_RUNNING = (
    "RUNNING",
    "CONFIGURING",
    "COMPLETING",
    "SUSPENDED",
    "STOPPED",
    "SIGNALING",
    "STAGE_OUT",
    "RESIZING",
)
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)"
    r"|(QOS|Account)NotAllowed|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+"
)


def _quote(text: str) -> str:
    """sbatch splits a directive as a shell would, but expands nothing."""
    return text if re.fullmatch(r"[\w.:@=,+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _options(job: JobOptions) -> dict[str, str]:
    values = {
        "job-name": "trainmark",
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "time": job.time,
        "signal": f"B:USR1@{base.warning_seconds(job)}",
        "output": "/dev/null",
        "gres": job.gpus_per_node and f"gpu:{job.gpus_per_node}",
        "cpus-per-task": job.cores_per_node,
        "account": job.account,
        "partition": job.partition and job.partition[0],
    }
    return {name: str(value) for name, value in values.items() if value}


def directives(job: JobOptions) -> list[str]:
    options = [f"--{name}={_quote(value)}" for name, value in _options(job).items()]
    return [f"#SBATCH {line}" for line in (*options, *["--exclusive"] * job.exclusive, *job.directive)]


def submit(script: Path, job: JobOptions) -> str:
    # A variable such as SBATCH_PARTITION would override the script, but not the command line.
    options = _options(job)
    firm = [
        f"--{name}={options[name]}" for name in ("partition", "account", "time", "signal") if name in options
    ]
    answer = base.call([PROGRAM, "--parsable", *firm, str(script)], script.parent)
    found = re.search(r"^(\d+)(;.*)?$", answer.output, re.MULTILINE)
    if not (answer.ok and found):
        raise base.refusal("Slurm", answer)
    return found[1]


def status(job_id: str) -> JobState:
    answer = base.call(["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%r"])
    if not answer.ok and "Invalid job id" not in answer.errors:
        return JobState("unknown", answer.said)
    if not answer.output.strip():  # the controller forgets a job some minutes after its end
        answer = base.call(["sacct", "--noheader", "--parsable2", "-X", f"--jobs={job_id}", "--format=State"])
        known = answer.output.strip() if answer.ok else ""
        return JobState("ended", known.rpartition("\n")[2] or "no longer known to Slurm")
    name, _, reason = answer.output.strip().partition("\n")[0].partition("|")
    state = "pending" if name in _PENDING else "running" if name in _RUNNING else "ended"
    detail = name if reason in ("", "None") else f"{name} ({reason})"
    return JobState(state, detail, state == "pending" and bool(_HOPELESS.fullmatch(reason)))


def cancel(job_id: str) -> None:
    base.cancel_with("scancel", job_id)


def allocation(environment: Mapping[str, str]) -> Allocation | None:
    job_id, nodes = environment.get("SLURM_JOB_ID"), environment.get("SLURM_JOB_NODELIST")
    if not (job_id and nodes):
        return None

    def end() -> float | None:
        left = base.clock_seconds(
            base.call(["squeue", "--noheader", f"--jobs={job_id}", "--format=%L"]).output
        )
        stated = environment.get("SLURM_JOB_END_TIME", "")
        return time.time() + left if left is not None else float(stated) if stated.isdecimal() else None

    return Allocation(f"slurm {job_id}", [host.name for host in parse_hosts(nodes)], "srun", end)
