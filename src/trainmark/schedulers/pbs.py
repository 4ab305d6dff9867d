"""PBS Professional and OpenPBS."""

import re
import time
from collections.abc import Mapping
from pathlib import Path

from trainmark.errors import UserError
from trainmark.plan.hosts import read_host_file
from trainmark.plan.site import JobOptions
from trainmark.schedulers import base
from trainmark.schedulers.base import Allocation, JobState

PROGRAM = "qsub"
CARRIES_ENVIRONMENT = True

_STATES = {
    **dict.fromkeys("QHWTM", "pending"),
    **dict.fromkeys("REBSU", "running"),
    **dict.fromkeys("FCX", "ended"),
}


def _quote(text: str) -> str:
    """qsub knows both kinds of quote, and no escapes."""
    if re.fullmatch(r"[\w.:@=+-]+", text):
        return text
    if '"' in text and "'" in text:
        raise UserError(f"PBS cannot take {text}, which has both kinds of quote.")
    return f"'{text}'" if '"' in text else f'"{text}"'


def directives(job: JobOptions) -> list[str]:
    chunk = (("ncpus", job.cores_per_node), ("ngpus", job.gpus_per_node))
    named = (("-A", job.account), ("-q", job.partition and job.partition[0]))
    lines = [
        "-N trainmark",
        f"-l select={job.nodes}" + "".join(f":{name}={count}" for name, count in chunk if count),
        "-l place=scatter" + (":excl" if job.exclusive else ""),
        f"-l walltime={job.time}",
        *("-S /bin/bash", "-j oe", "-o /dev/null", "-V"),
        *(f"{flag} {_quote(value)}" for flag, value in named if value),
    ]
    return [f"#PBS {line}" for line in (*lines, *job.directive)]


def submit(script: Path, job: JobOptions) -> str:
    answer = base.call([PROGRAM, script.name], script.parent)
    found = re.search(r"^(\d+(\.\S+)?)$", answer.output, re.MULTILINE)
    if not (answer.ok and found):
        raise base.refusal("PBS", answer)
    return found[1]


def _describe(job_id: str) -> tuple[base.Answer, dict[str, str]]:
    answer = base.call(["qstat", "-f", job_id])
    if "Job has finished" in answer.errors:
        answer = base.call(["qstat", "-x", "-f", job_id])
    unwrapped = answer.output.replace("\n\t", "")  # a long value goes on after a tab
    return answer, dict(re.findall(r"^ +([\w.]+) = (.*)$", unwrapped, re.MULTILINE))


def status(job_id: str) -> JobState:
    answer, fields = _describe(job_id)
    if "job_state" not in fields:
        gone = "Unknown Job Id" in answer.errors  # the server keeps no history
        return JobState("ended", "no longer known to PBS") if gone else JobState("unknown", answer.said)
    letter, comment = fields["job_state"].strip(), fields.get("comment", "").strip()
    state = _STATES.get(letter, "unknown")
    return JobState(
        state, f"{letter} ({comment})" if comment else letter, comment.startswith("Can Never Run")
    )


def cancel(job_id: str) -> None:
    base.cancel_with("qdel", job_id)


def allocation(environment: Mapping[str, str]) -> Allocation | None:
    job_id, nodes = environment.get("PBS_JOBID"), environment.get("PBS_NODEFILE")
    if not (job_id and nodes):
        return None

    def end() -> float | None:
        fields = _describe(job_id)[1]
        limit = base.clock_seconds(fields.get("Resource_List.walltime", ""))
        used = base.clock_seconds(fields.get("resources_used.walltime", "")) or 0
        return None if limit is None else time.time() + limit - used

    return Allocation(f"pbs {job_id}", [host.name for host in read_host_file(Path(nodes))], "ssh", end)
