"""One trial: from a case to a job, and from the job's end to a recorded ending."""

from collections.abc import Sequence

from trainmark.analysis.results import trial_rate
from trainmark.analysis.verification import first_failure, verify
from trainmark.launch.fleet import Fleet
from trainmark.launch.jobs import Failure, Job
from trainmark.launch.meeting import make_job, nccl_transports
from trainmark.plan import placement
from trainmark.plan.cases import Case
from trainmark.plan.placement import Node
from trainmark.plan.values import SYNTHETIC
from trainmark.store import legs, records
from trainmark.store.records import Ending, Setup
from trainmark.store.trials import TrialFolder
from trainmark.system.network import NoNetworkError
from trainmark.worker.protocol import Measurement, Source, Spec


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
        strategy=case.strategy.definition,
        strategy_digest=case.strategy_digest,
        strategy_megabytes=case.strategy.megabytes,
        link_bits_per_second=case.link_bits_per_second,
        tuning=axes.tuning,
        iterations=timing.iterations,
        seed=seed,
        data=data,
        loader=axes.loader,
        cold=axes.cold,
        resident=axes.data == SYNTHETIC,
        window_seconds=timing.window_seconds,
        steps=timing.steps,
        warmup_steps=timing.warmup_steps,
        warmup_seconds=timing.warmup_seconds,
        timeout_seconds=timing.timeout_seconds,
    )


class RunningTrial:
    def __init__(
        self, case: Case, round_number: int, setup: Setup, seed: int, fleet: Fleet, nodes: Sequence[Node]
    ) -> None:
        self.case, self._device = case, setup.device
        self._folder = TrialFolder(fleet.workshop.folder, case, round_number)
        self._started = legs.now()
        self._refusal: Failure | None = None
        self.job: Job | None = None
        stack = case.axes.stack

        def spec_on(host: str) -> Spec:
            return make_spec(
                case, setup, seed, fleet.sources[stack, host].get(case.source) if case.source else None
            )

        self._folder.begin(spec_on(nodes[0].name))
        seats = placement.place(case.processes, case.widest, nodes, setup.device)
        if why := placement.why_not(case.processes, nodes, setup.device):
            hint = "; --link-rate keeps all ranks on one host" if case.link_bits_per_second else ""
            self._refusal = Failure("unsupported", why + hint)
        elif why := next(filter(None, (fleet.unusable.get((stack, seat.host)) for seat in seats)), None):
            self._refusal = Failure("failed", why)
        else:
            try:
                self.job = make_job(
                    fleet, stack, "trial", seats, spec_on, self._folder.log, self._folder.add_event
                )
            except NoNetworkError as error:
                self._refusal = Failure("failed", str(error))

    def _transports(self, job: Job, backend: str | None) -> list[str]:
        if self.case.axes.ranks == 1:
            return []
        if backend == "nccl":
            return nccl_transports([process.log for process in job.processes], len(job.agents))
        return ["Gloo/Socket" if backend == "gloo" else str(backend)]

    def finish(self, leg: int) -> tuple[Ending, float | None]:
        """Judge and record the trial. Returns its ending, and its rate if it is ok."""
        job, rate, transports = self.job, None, []
        failure = job.failure if job else self._refusal
        if job and not failure:
            measurements = [records.parse(Measurement, process.result) for process in job.processes]
            transports = self._transports(job, measurements[0].applied.get("backend"))
            if reason := first_failure(verify(self.case, self._device, measurements)):
                failure = Failure("invalid", reason)
            else:
                rate = trial_rate(self.case, measurements)
        ending = Ending(
            status=failure.status.replace("bad input", "failed") if failure else "ok",
            reason=failure.reason if failure else None,
            leg=leg,
            started=self._started,
            seconds=job.seconds if job else 0.0,
            loads=job.loads if job else {},
            transports=transports,
        )
        self._folder.end(ending)
        return ending, rate
