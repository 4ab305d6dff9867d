"""Where a run stands: whether a driver works on it, and if not, why it is unfinished."""

import contextlib
import datetime
import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from trainmark.errors import UserError
from trainmark.launch import submission
from trainmark.present.document import count, duration
from trainmark.schedulers.base import JobState
from trainmark.store import invocations, records
from trainmark.store.artifacts.excerpts import is_file_in, log_tail
from trainmark.store.layout import JOBS, LEGS
from trainmark.store.records import Invocation, Run, Submission
from trainmark.store.sharing import seal
from trainmark.web.background import BackgroundAnswers

RUNNING, STOPPING, QUEUED = "running", "stopping", "queued"
STOPPED, DIED, NOT_BEGUN = "stopped", "died", "not begun"
COMPLETE, DAMAGED, NEWER_FORMAT = "complete", "damaged", "newer format"
_SCHEDULER_WAIT_SECONDS, _SCHEDULER_KEEP_SECONDS = 2.0, 20.0


@dataclass(frozen=True)
class Tally:
    """How far an unfinished run got."""

    done: int
    total: int  # 0 until a driver has planned the cases
    command: str | None  # the one that takes --resume; an imported run has none
    is_damaged: bool

    @classmethod
    def of(cls, run: Run) -> "Tally":
        setup = run.manifest.setup
        command = None if setup and setup.is_imported else "selftest" if run.manifest.plan.twins else "run"
        total = len(setup.cases) * setup.timing.rounds if setup else 0
        is_damaged = bool(run.damaged_trials or run.unrepaired_records or not command)
        return cls(sum(map(len, run.outlines.values())), total, command, is_damaged)

    @property
    def when(self) -> str:
        return f"after {self.done:,} of {count(self.total, 'trial')}" if self.done else "before any trial"


@dataclass(frozen=True)
class Halt:
    """Why no driver works on an unfinished run, and how to continue it."""

    state: str
    headline: str  # empty if the report's own says it
    cause: str
    resume: str = ""  # a command
    log: str = ""  # the end of its job's output

    @property
    def tone(self) -> str:
        return "bad" if self.state in (DIED, DAMAGED) else "warn"


def _legs(run: Path) -> list[Invocation]:
    with contextlib.suppress(OSError, OverflowError, ValueError):
        if all(is_file_in(run, file) for file in run.glob(f"{LEGS}/*.json")):
            return invocations.read_legs(run)
    return []


def driver_of(run: Path) -> Invocation | None:
    """Return the invocation of the driver that is working on a run, if there is one."""
    with contextlib.suppress(OSError, OverflowError, ValueError):
        return next((leg for leg in reversed(_legs(run)) if invocations.is_alive(run, leg)), None)
    return None


def has_had_driver(run: Path) -> bool:
    return bool(_legs(run))


def _last_job(run: Path) -> Submission | None:
    if all(is_file_in(run, file) for file in run.glob(f"{JOBS}/*.json")):
        return next(filter(None, reversed(records.read_numbered(Submission, run / JOBS).values())), None)
    return None


def _ran_in(leg: Invocation, job: Submission) -> bool:
    return leg.allocation == f"{job.scheduler} {job.id.partition(';')[0]}"  # without its cluster


def _ask_scheduler(run: Path, job: Submission) -> JobState:
    if not seal.holds(run):  # its id would name some other job here
        return JobState("unknown", "the run is not yours, or is a copy")
    try:
        return submission.state_of(job)
    except UserError as error:
        return JobState("unknown", str(error))


def _keep_seconds(state: JobState) -> float:
    return math.inf if state.state == "ended" else _SCHEDULER_KEEP_SECONDS


def _after_driver(leg: Invocation, tally: Tally) -> tuple[str, str, str]:
    """Return the state, the headline and the cause for a run that this driver left unfinished."""
    if leg.error:
        return DIED, f"Died {tally.when}", leg.error
    if leg.ended:
        return STOPPED, f"Stopped {tally.when}", f"Its driver stopped at {leg.ended[:19].replace('T', ' ')}."
    driver = f"Its driver, process {leg.pid} on {leg.host},"
    if invocations.is_local(leg):
        return DIED, f"Died {tally.when}", f"{driver} was killed or crashed."
    return (
        DIED,
        f"Died {tally.when}",
        f"{driver} no longer sends its heartbeat. It was killed or suspended, or its host went down.",
    )


def silence(run: Path, driver: Invocation) -> str:
    """Return a warning if a driver on another host is late with its heartbeat, or an empty string."""
    seconds = 0 if invocations.is_local(driver) else invocations.silent_seconds(run, driver)
    late = f"Its driver on {driver.host} has been silent for {duration(seconds)}, and may have died."
    return late if seconds > 4 * invocations.HEARTBEAT_SECONDS else ""


class Halts:
    """Explains unfinished runs. Only a job in which no driver has started makes it ask the scheduler."""

    def __init__(self) -> None:
        self._jobs = BackgroundAnswers[JobState](_SCHEDULER_WAIT_SECONDS)

    def job_state(self, run: Path) -> JobState | None:
        """Return the state of a run's latest job, or None if it has none or a driver has started since."""
        if not (job := _last_job(run)) or any(_has_taken_over(leg, job) for leg in _legs(run)):
            return None
        state = self._jobs.get((run, job.id), lambda: _ask_scheduler(run, job), _keep_seconds)
        return state or JobState("unknown", "the scheduler has not answered yet")

    def explain(self, run: Path, tally: Tally) -> Halt:
        """Return why no driver works on this unfinished run."""
        legs, job, waiting = _legs(run), _last_job(run), self.job_state(run)
        if job and waiting and waiting.state != "ended":
            if waiting.state == "unknown":
                cause = f"Whether it still waits is not known: {waiting.detail.rstrip('.')}."
                return Halt(QUEUED, f"Submitted as job {job.id}", cause)
            cause = f"No driver has started in it yet. The scheduler says {waiting.detail}."
            doing = "Queued" if waiting.state == "pending" else "Starting"
            return Halt(QUEUED, f"{doing} as job {job.id}", cause)
        if job and waiting:
            cause = f"Job {job.id} ended before trainmark started in it. The scheduler says {waiting.detail}."
            words = (STOPPED, f"Stopped {tally.when}", cause)
        elif tally.is_damaged:
            words = (DAMAGED, "", "Some of its files are missing or damaged.")
        elif legs:
            words = _after_driver(legs[-1], tally)
        else:
            words = (NOT_BEGUN, "This run has not begun", "No driver has started on it.")
        if not (job and (waiting or (legs and _ran_in(legs[-1], job)))):
            return Halt(*words, _resume(tally.command, run))
        return Halt(*words, _resume("submit", run), _job_lines(run, job, has_run=not waiting))


def _has_taken_over(leg: Invocation, job: Submission) -> bool:
    """Return whether a driver ran in this job, or started elsewhere after it was submitted."""
    with contextlib.suppress(ValueError, TypeError):
        started, submitted = map(datetime.datetime.fromisoformat, (leg.started, job.submitted))
        return _ran_in(leg, job) or started > submitted
    return _ran_in(leg, job)


def _resume(command: str | None, run: Path) -> str:
    return f"trainmark {command} --resume {shlex.quote(str(run))}" if command else ""


def _job_lines(run: Path, job: Submission, has_run: bool) -> str:
    """Return what a job's output says of its end. After a driver, the rest of it is the report."""
    tail = log_tail(run, submission.job_log(run, job.number))
    if not has_run:
        return tail
    causes = (line.partition(". Continue with")[0] for line in tail.splitlines())
    return "\n".join(line for line in causes if line.startswith(("Stopped", "slurmstepd:")))
