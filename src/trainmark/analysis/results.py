"""Summarises a case's trials as a status, a rate and other metrics."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmark.analysis import external, stats
from trainmark.analysis.bulky import Bulky
from trainmark.analysis.expectation import Expectation
from trainmark.analysis.local_modules import modules_digest
from trainmark.analysis.metrics import (
    accuracy,
    checkpoints,
    communication,
    device_pairs,
    efficiency,
    input_pipeline,
    latency,
    layouts,
    losses,
    registry,
    shape_search,
    soak,
    step_times,
    sweep,
    usage,
    xids,
)
from trainmark.analysis.metrics.accuracy import Accuracy
from trainmark.analysis.metrics.checkpoints import Checkpoints
from trainmark.analysis.metrics.communication import Communication
from trainmark.analysis.metrics.device_pairs import DevicePairs
from trainmark.analysis.metrics.efficiency import Efficiency
from trainmark.analysis.metrics.input_pipeline import Input
from trainmark.analysis.metrics.latency import Latency
from trainmark.analysis.metrics.layouts import LayoutResult
from trainmark.analysis.metrics.losses import Loss
from trainmark.analysis.metrics.peaks import Peaks
from trainmark.analysis.metrics.registry import Metric, MetricEstimate, MetricSource
from trainmark.analysis.metrics.shape_search import TriedShape
from trainmark.analysis.metrics.soak import Soak
from trainmark.analysis.metrics.step_times import Steps
from trainmark.analysis.metrics.sweep import Sweep
from trainmark.analysis.metrics.usage import Usage
from trainmark.analysis.metrics.xids import XidEvents
from trainmark.analysis.stats import Estimate
from trainmark.analysis.verification import verify
from trainmark.plan.cases import Axes, Case
from trainmark.plan.options.plan import Plan
from trainmark.plan.repro_command import command_for
from trainmark.store.artifacts.observations import Observation
from trainmark.store.records import Trial
from trainmark.store.trials import TRACE_FILE
from trainmark.worker.protocol import Measurement
from trainmark.worker.status import Origin, Status

FAILURES_TO_DROP = 2


@dataclass(frozen=True)
class RoundResult:
    """The result of one case in one round."""

    round: int
    leg: int
    status: str
    reason: str | None
    rate: float | None
    hosts: list[str]
    folder: str
    metrics: dict[str, int | float] = field(default_factory=dict)
    interleaved: bool = False  # it took turns with the cases that it is compared with
    whole_window_reason: str | None = None  # why it did not
    copy_rates: list[float] = field(default_factory=list)  # of each copy that trainmark measured
    bundle: str | None = None  # the file that holds `folder`


@dataclass(frozen=True)
class Profile:
    """The profiler's trace of a case, and its most expensive operators."""

    trace: str  # relative to the run's folder
    costliest_operators: dict[str, float]


@dataclass(frozen=True)
class CaseResult:
    """The result of one case over all of its rounds."""

    id: str
    workload: str
    weight: int | float
    status: str
    reason: str | None
    axes: Axes
    unit: str
    tags: list[str]
    rate: Estimate | None = None
    rates: list[float] = field(default_factory=list)
    slow_rounds: list[int] = field(default_factory=list)
    data_wait: float | None = None
    hosts: list[str] = field(default_factory=list)
    threads: int | None = None
    devices: list[str] = field(default_factory=list)
    transports: list[str] = field(default_factory=list)
    copy_rates: list[float] = field(default_factory=list)
    input: Input | None = None
    communication: Communication | None = None
    losses: list[Loss] = field(default_factory=list)
    kernels: str | None = None
    compile_seconds: Estimate | None = None
    accuracy: Accuracy | None = None
    longest_compile_seconds: float | None = None  # later rounds may find a cache
    efficiency: Efficiency | None = None
    telemetry: Usage | None = None
    soak: Soak | None = None
    xids: XidEvents | None = None
    profile: Profile | None = None
    tried_batches: dict[int, str] = field(default_factory=dict)
    ran_in: str = ""  # the stack, which for the default one can be a framework's own
    command: str = ""  # that runs it again
    evidence: Bulky[Mapping[str, Any]] = field(default_factory=dict)
    rounds: list[RoundResult] = field(default_factory=list)
    log: str | None = None  # the folder of the first trial that went wrong
    job: str | None = None  # the folder of its run, in the report of several jobs
    origin: str = "measured"  # or "command" or "imported"
    verified: bool = False  # it is ok by trainmark's own evidence
    cut_short: bool = False
    observations: list[Observation] = field(default_factory=list)  # of another program, one a round
    metrics: dict[str, MetricEstimate] = field(default_factory=dict)  # those that every round has
    steps: Steps | None = None
    layout: LayoutResult | None = None
    sweep: Sweep | None = None
    shapes: list[TriedShape] = field(default_factory=list)  # that `matmul` searched
    device_pairs: DevicePairs | None = None
    checkpoints: Checkpoints | None = None
    expectation: Expectation | None = None  # of a probe
    inference: bool = False  # it is never compared with training, or scored with it
    latency: Latency | None = None  # of inference that trainmark timed

    @property
    def is_unverified(self) -> bool:
        return self.origin != Origin.MEASURED

    def marked_unit(self, unit: str) -> str:
        """Return a unit that says if it is of inference. Values in different units are never compared."""
        return f"{unit} (inference)" if self.inference and unit else unit

    def values_of(self, metric: Metric) -> list[float]:
        """Return the metric's value in each round, or nothing if the case lacks the metric."""
        if metric.name not in self.metrics:
            return []
        return [result.metrics[metric.name] for result in self.rounds if metric.name in result.metrics]

    def why_lacking(self, metric: Metric) -> str:
        """Say why the case has no value of the metric, and what would give it one."""
        if not self.rate:
            return f"{self.status}: {self.reason}"
        if metric.name == "mfu" and self.efficiency and self.efficiency.mfu_reason:
            return f"it has no mfu: {self.efficiency.mfu_reason}"
        needs = metric.needs
        if self.is_unverified and metric.name == "mfu":
            needs = "a case that trainmark measured itself, or a usable MFU in a log of torchtitan"
        elif self.is_unverified and not metric.in_logs:
            needs = "a case that trainmark measured itself"
        return f"it has no {metric.name}, which needs {needs}"


def process_rate(case: Case, measurement: Measurement) -> float:
    """Return one process's throughput, in the workload's unit per second."""
    return measurement.window.items / measurement.window.seconds / case.definition.items_per_unit


def trial_rate(case: Case, measurements: Sequence[Measurement]) -> float:
    """Return a trial's throughput, in the workload's unit per second.

    For ranks, this is their total work divided by the slowest rank's time. For independent copies, it is the
    mean of their rates.
    """
    if case.axes.copies > 1:
        return statistics.fmean(process_rate(case, measurement) for measurement in measurements)
    return (
        sum(measurement.window.items for measurement in measurements)
        / case.definition.items_per_unit
        / max(measurement.window.seconds for measurement in measurements)
    )


def is_dropped(statuses: Sequence[str]) -> bool:
    """Return whether a case with these trial statuses should skip its remaining rounds.

    More rounds of a case that cannot run, or that keeps failing, would only cost time.
    """
    last = statuses[-FAILURES_TO_DROP:]
    return Status.UNSUPPORTED in statuses or (len(last) == FAILURES_TO_DROP and Status.OK not in last)


def _evidence(case: Case, device: str, trial: Trial) -> dict[str, Any]:
    first = trial.measurements[0]
    checks = verify(case, device, trial.measurements)
    return {
        "round": trial.round,
        **{
            name: {"result": check.result, "reason": check.reason, **check.facts}
            for name, check in checks.items()
        },
        "window": vars(first.window),
        "parameters": sum(
            model.parameters for model in ([first.inference] if first.inference else first.parts)
        ),
        "local_modules": modules_digest(trial),
        "applied": first.applied,
        "details": first.details,
        "strategy": first.exchange.details if first.exchange else None,
    }


def _profile(trial: Trial) -> Profile:
    return Profile(f"{trial.folder}/{TRACE_FILE}", trial.measurements[0].costliest_operators)


def _measured(case: Case, device: str, trials: Sequence[Trial], shown: Trial) -> dict[str, Any]:
    return {
        "hosts": [measurement.member.host for measurement in shown.measurements],
        "devices": [measurement.member.device for measurement in shown.measurements],
        "transports": sorted({name for trial in trials for name in trial.ending.transports}),
        "threads": shown.measurements[0].threads,
        "kernels": shown.measurements[0].kernels,
        "evidence": _evidence(case, device, shown),
    }


def _verified(case: Case, trials: Sequence[Trial], plan: Plan, peaks: Peaks) -> dict[str, Any]:
    compiling = [
        max(measurement.compile_seconds or 0.0 for measurement in trial.measurements) for trial in trials
    ]
    copies = zip(*(trial.measurements for trial in trials), strict=True) if case.axes.copies > 1 else ()
    data_wait = min(1.0, statistics.median(input_pipeline.wait_shares(trials)))
    return {
        "verified": True,
        "data_wait": None if case.definition.is_script else data_wait,
        "copy_rates": [
            statistics.median(process_rate(case, measurement) for measurement in copy) for copy in copies
        ],
        "input": input_pipeline.summarise(trials),
        "communication": communication.summarise(trials, has_layout=bool(case.layout)),
        "losses": losses.summarise(case, trials),
        "compile_seconds": stats.median(compiling) if all(compiling) else None,
        "longest_compile_seconds": max(compiling) or None,
        "efficiency": efficiency.summarise(trials, peaks, has_layout=bool(case.layout)),
        "telemetry": usage.summarise(case, trials),
        "steps": step_times.summarise(trials),
        "latency": latency.summarise(case, trials),
        "sweep": sweep.summarise(case, trials),
        "shapes": shape_search.summarise(case, trials),
        "device_pairs": device_pairs.summarise(case, trials),
        "checkpoints": checkpoints.summarise(case, trials),
        "soak": soak.summarise(case, trials),
        "profile": _profile(trials[0]) if plan.profile and trials[0].round == 1 else None,
        "accuracy": accuracy.summarise(trials, plan),
    }


def _round(case: Case, trial: Trial, plan: Plan, peaks: Peaks, counts: bool) -> RoundResult:
    rate, ending = None, trial.ending
    if counts:
        rate = trial.observation.rate if trial.observation else trial_rate(case, trial.measurements)
    metrics = {} if rate is None else registry.read_trial(MetricSource(case, trial, rate, plan, peaks))
    hosts = list(dict.fromkeys(member.host for member in trial.members))
    copies = trial.measurements if counts and case.axes.copies > 1 else ()
    return RoundResult(
        trial.round,
        ending.leg,
        ending.status,
        ending.reason,
        rate,
        hosts,
        trial.folder,
        metrics,
        interleaved=any(measurement.window.slices for measurement in trial.measurements),
        whole_window_reason=ending.whole_window_reason,
        copy_rates=[process_rate(case, measurement) for measurement in copies],
        bundle=trial.bundle,
    )


def summarise(case: Case, device: str, trials: Sequence[Trial], plan: Plan, peaks: Peaks) -> CaseResult:
    """Return a case's result. The case has a rate only if all of its trials are ok."""
    failed_trial = next((trial for trial in trials if trial.ending.status != Status.OK), None)
    rounds = [_round(case, trial, plan, peaks, counts=not failed_trial) for trial in trials]
    rates = [result.rate for result in rounds if result.rate is not None]
    fields: dict[str, Any] = {"status": "pending", "reason": "it has not run yet", "rounds": rounds}
    if shown := failed_trial or (trials[-1] if trials else None):
        fields.update(status=shown.ending.status, reason=shown.ending.reason)
        fields.update(_measured(case, device, trials, shown) if shown.measurements else {})
    if case.origin != Origin.IMPORTED:
        fields.update(log=failed_trial and failed_trial.folder, command=command_for(case, plan, device))
    if case.origin != Origin.MEASURED:
        fields.update(external.summarise(case, trials, is_ok=bool(rates)))
    elif rates:
        fields.update(_verified(case, trials, plan, peaks))
    if rates:
        limit = stats.slow_outlier_limit(rates)
        slow = [result.round for result in rounds if result.rate is not None and result.rate < limit]
        fields.update(rate=stats.median(rates), rates=rates, slow_rounds=slow)
    return CaseResult(
        case.id,
        case.workload,
        int(case.weight) if float(case.weight).is_integer() else case.weight,
        axes=case.axes,
        unit=f"{case.definition.unit}/s",
        tags=case.tags,
        ran_in=(shown and shown.ending.stack) or case.axes.stack,
        tried_batches=case.tried_batches,
        origin=case.origin,
        inference=case.definition.is_inference,
        layout=layouts.summarise(case, trials, rates),
        xids=xids.summarise(device, trials),
        metrics=registry.summarise(
            case, plan, [result.metrics for result in rounds if result.metrics], trials
        ),
        **fields,
    )
