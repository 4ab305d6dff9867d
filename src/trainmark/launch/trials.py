"""One trial: from a case to a job, and from the job's end to a recorded ending."""

import dataclasses
import sys
import time
from collections.abc import Sequence

from trainmark.analysis.results import trial_rate
from trainmark.analysis.verification import first_failure, verify
from trainmark.launch.jobs import Failure, Job, Process
from trainmark.launch.workshop import Workshop
from trainmark.plan import placement
from trainmark.plan.cases import Case
from trainmark.store import legs, records
from trainmark.store.records import Ending, Setup
from trainmark.store.trials import TrialFolder
from trainmark.worker.protocol import Measurement, Source, Spec

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def make_spec(case: Case, setup: Setup, seed: int, data: Source | None) -> Spec:
    axes, timing = case.axes, setup.timing
    return Spec(
        workload=case.definition.model or case.workload,
        definition=case.definition.definition,
        definition_digest=case.definition.digest,
        size=axes.size,
        batch=axes.batch,
        precision=axes.precision,
        device=setup.device,
        ranks=axes.ranks,
        copies=axes.copies,
        strategy=axes.strategy,
        seed=seed,
        data=data,
        window_seconds=timing.window_seconds,
        steps=timing.steps,
        warmup_steps=timing.warmup_steps,
        warmup_seconds=timing.warmup_seconds,
        timeout_seconds=timing.timeout_seconds,
    )


class RunningTrial:
    def __init__(
        self, case: Case, round_number: int, spec: Spec, nodes: Sequence[placement.Node], workshop: Workshop
    ) -> None:
        self.case, self._device = case, spec.device
        self._folder = TrialFolder(workshop.folder, case, round_number)
        self._folder.begin(spec)
        self._started = legs.now()
        self._refusal = placement.why_not(case.processes, nodes, spec.device)
        self.job = None if self._refusal else self._make_job(spec, nodes, workshop)

    def _make_job(self, spec: Spec, nodes: Sequence[placement.Node], workshop: Workshop) -> Job:
        processes = [
            Process(
                workshop.agent,
                "trial",
                {"spec": dataclasses.asdict(spec), "seat": dataclasses.asdict(seat)},
                self._folder.log(seat.process),
                {"GLOO_SOCKET_IFNAME": _LOOPBACK},
            )
            for seat in placement.place(self.case.processes, self.case.widest, nodes, spec.device)
        ]
        return Job(
            processes,
            spec.timeout_seconds,
            "127.0.0.1" if len(processes) > 1 else None,
            self._folder.add_event,
        )

    def finish(self, leg: int) -> tuple[Ending, float | None]:
        """Judge and record the trial. Returns its ending, and its rate if it is ok."""
        job, rate = self.job, None
        failure = job.failure if job else Failure("unsupported", self._refusal or "")
        if job and not failure:
            measurements = [records.parse(Measurement, process.result) for process in job.processes]
            if reason := first_failure(verify(self.case, self._device, measurements)):
                failure = Failure("invalid", reason)
            else:
                rate = trial_rate(self.case, measurements)
        ending = Ending(
            status=failure.status.replace("bad input", "failed") if failure else "ok",
            reason=failure.reason if failure else None,
            leg=leg,
            started=self._started,
            seconds=time.monotonic() - job.started if job else 0.0,
            loads=job.loads if job else {},
        )
        self._folder.end(ending)
        return ending, rate
