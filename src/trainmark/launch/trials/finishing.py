"""Judges a trial whose processes have ended, and records its outcome. Every trial finishes here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmark.analysis.results import trial_rate
from trainmark.analysis.verification import first_failure, verify
from trainmark.importers.command_output import judge_output
from trainmark.importers.failure_patterns import says_out_of_memory
from trainmark.launch.agents.rendezvous import nccl_transports
from trainmark.launch.agents.worker_group import Failure, WorkerGroup
from trainmark.launch.signals import StoppedError
from trainmark.plan.cases import Case
from trainmark.plan.selection import program_digest
from trainmark.store import atomic_io, invocations, records
from trainmark.store.artifacts.excerpts import log_tail
from trainmark.store.records import TrialOutcome
from trainmark.store.trials import TrialFolder
from trainmark.worker.protocol import Measurement
from trainmark.worker.script.records import NEVER_STEPPED
from trainmark.worker.status import Phase, Status


@dataclass(frozen=True)
class _Verdict:
    failure: Failure | None
    rate: float | None = None
    transports: list[str] = field(default_factory=list)


def _of_script(failure: Failure, group: WorkerGroup) -> Failure:
    """Return a script's failure, with advice that suits a script."""
    phases, reason = {process.phase for process in group.processes}, failure.reason
    if failure.status == Status.TIMEOUT and phases == {Phase.BUILDING}:
        reason = f"{reason.partition(':')[0]}: the script took no optimizer step. {NEVER_STEPPED}"
    elif failure.status == Status.OOM:
        reason = re.sub(r"try a smaller --batch( or --size)?", "give the script a smaller batch", reason)
    if failure.status != Status.BAD_INPUT and Phase.CHECKING in phases:
        reason += "; that was after the timed window, in the watched steps, which run without torch.compile"
    return Failure(failure.status, reason, failure.bug)


@dataclass
class TrialRecorder:
    """Judges and records one trial. Create it when the trial starts."""

    folder: TrialFolder
    case: Case
    device: str
    stack: str
    stops_on_full_disk: bool = False  # only at a case's first such failure; later ones count against it
    usable_cores: dict[str, int] = field(default_factory=dict)
    started: str = field(default_factory=invocations.now)
    whole_window_reason: str | None = None
    suspensions: list[float] = field(default_factory=list)

    def finish(
        self, group: WorkerGroup | None, leg: int, refusal: Failure | None = None
    ) -> tuple[TrialOutcome, float | None]:
        """Judge and record a worker group that is done, or the `refusal` that says why it has no result.

        `leg` is the number of the driver's invocation. Returns the trial's outcome, and its rate if it is ok.
        """
        verdict = self._judge(group) if group and not refusal else _Verdict(refusal)
        failure, status = verdict.failure, Status.OK
        if failure:
            self._raise_if_disk_is_full(failure, group)
            status = Status.FAILED if failure.status == Status.BAD_INPUT else failure.status
        outcome = TrialOutcome(
            status=status,
            reason=failure.reason if failure else None,
            leg=leg,
            started=self.started,
            seconds=group.seconds if group else 0.0,
            loads=group.loads if group else {},
            transports=verdict.transports,
            stack=self.stack,
            usable_cores=self.usable_cores,
            whole_window_reason=self.whole_window_reason,
            suspensions=self.suspensions,
        )
        self.folder.end(outcome)
        return outcome, verdict.rate

    def _judge(self, group: WorkerGroup) -> _Verdict:
        program = self.case.definition.program
        if program and program_digest(program) != self.case.definition.digest:
            raise StoppedError(f"Stopped, as a script of {self.case.workload} has changed")
        if program and not program.script:
            return self._judge_command(group)
        if failure := group.failure:
            return _Verdict(_of_script(failure, group) if program else failure)
        return self._judge_measurements(group)

    def _judge_measurements(self, group: WorkerGroup) -> _Verdict:
        measurements = [records.parse(Measurement, result) for result in group.results]
        transports = self._transports(group, measurements)
        if reason := first_failure(verify(self.case, self.device, measurements)):
            status = Status.INVALID if len(measurements) == self.case.processes else Status.FAILED
            return _Verdict(Failure(status, reason), None, transports)
        return _Verdict(None, trial_rate(self.case, measurements), transports)

    def _transports(self, group: WorkerGroup, measurements: Sequence[Measurement]) -> list[str]:
        if self.case.axes.ranks == 1:
            return []
        backend = measurements[0].applied.get("backend")
        if backend == "nccl":
            hosts = {measurement.member.host for measurement in measurements}
            return nccl_transports([process.log for process in group.processes], len(hosts))
        return ["Gloo/Socket" if backend == "gloo" else str(backend)] if backend else []

    def _log_tails(self, group: WorkerGroup | None) -> list[str]:
        return [log_tail(self.folder.path, process.log) for process in (group.processes if group else ())]

    def _judge_command(self, group: WorkerGroup) -> _Verdict:
        if failure := group.failure:
            if failure.status == Status.FAILED and any(map(says_out_of_memory, self._log_tails(group))):
                return _Verdict(Failure(Status.OOM, f"out of memory: {failure.reason}"))
            return _Verdict(failure)
        atomic_io.require_room(self.folder.path)  # or the end of its output may be missing
        observation = judge_output(self.case, self.device, [process.log for process in group.processes])
        self.folder.observe(observation)
        failure = (
            None
            if observation.status == Status.OK
            else Failure(Status(observation.status), str(observation.reason))
        )
        return _Verdict(failure, observation.rate)

    def _raise_if_disk_is_full(self, failure: Failure, group: WorkerGroup | None) -> None:
        output = "\n".join([failure.reason, *self._log_tails(group)])
        is_a_disk = atomic_io.says_full(output) and "/dev/shm" not in output
        if is_a_disk and self.stops_on_full_disk and self.folder.note_no_room():
            raise StoppedError(f"Stopped, as {self.case.id} found a disk full ({failure.reason})")
