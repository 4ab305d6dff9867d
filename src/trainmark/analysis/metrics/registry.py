"""The table of metrics. An entry is all that a figure needs to be shown, compared, checked and tracked."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from trainmark.analysis import stats
from trainmark.analysis.metrics import accuracy, checkpoints, efficiency, step_times, usage
from trainmark.analysis.metrics.peaks import Peaks
from trainmark.analysis.stats import Estimate
from trainmark.errors import UserError, suggest
from trainmark.plan.cases import Case
from trainmark.plan.files.command_metrics import CommandMetric
from trainmark.plan.files.references import RATE_NAME, metric_name
from trainmark.plan.options.plan import Plan
from trainmark.store.records import Manifest, Trial
from trainmark.worker.protocol import Checkpoint

Direction = Literal["higher", "lower"]


@dataclass(frozen=True)
class MetricSource:
    """A trial that ended ok, with what is needed to read a metric from it."""

    case: Case
    trial: Trial
    rate: float
    plan: Plan
    peaks: Peaks

    @functools.cached_property
    def checkpoint_figures(self) -> checkpoints.TrialFigures | None:
        return checkpoints.trial_figures(self.case, self.trial)


def own_metrics(case: Case) -> Mapping[str, CommandMetric]:
    """Return the metrics that the suite defines for a case's command."""
    return case.definition.program.metrics if case.definition.program else {}


@dataclass(frozen=True)
class Metric:
    """One figure of a trial, and which way is better."""

    name: str
    # A format string of `items`, such as images, and of `plan`. Values in different units are never compared,
    # so a setting that changes a metric's meaning belongs in its unit.
    unit: str
    better: Direction
    read: Callable[[MetricSource], float | None]  # None if the trial does not have it
    needs: str  # completes "which needs ...", for a case that lacks it
    has_section: bool = False  # a section of the report already shows this very figure
    differs_on_cpu: bool = False  # on a CPU it measures something else than on an accelerator
    improved: str = "better"  # the verdicts for a clear change
    regressed: str = "worse"
    in_logs: bool = False  # another program's output can have it
    counts_items: bool = True  # it depends on what the rate counts, so both cases must count the same

    def unit_for(self, case: Case, plan: Plan) -> str:
        """Return the unit, or an empty string if the plan lacks a setting that it names."""
        if own := own_metrics(case).get(self.name):
            return own.unit
        try:
            return self.unit.format(items=case.definition.unit, plan=plan)
        except TypeError:
            return ""

    def word_for(self, has_risen: bool) -> str:
        """Return the verdict for a clear rise or a clear fall."""
        return self.improved if has_risen == (self.better == "higher") else self.regressed

    def verdict(self, ratio: Estimate, margin: float) -> str:
        """Judge the ratio of a new value to its baseline."""
        verdict = stats.verdict(ratio, margin)
        return verdict if verdict in ("same", "unclear") else self.word_for(ratio.value > 1)


@dataclass(frozen=True)
class MetricEstimate:
    """A metric's median over a case's rounds, with its 95% interval."""

    value: int | float  # a count stays an integer in a stored summary
    low: int | float | None
    high: int | float | None
    unit: str
    better: Direction


def _step_seconds(source: MetricSource) -> float | None:
    """Return the slowest rank's time for a step, or the mean over independent copies."""
    windows = [measurement.window for measurement in source.trial.measurements]
    if not all(window.steps for window in windows):
        return None
    seconds = [window.seconds / window.steps for window in windows]
    return statistics.fmean(seconds) if source.case.axes.copies > 1 else max(seconds)


def _step_time_metric(statistic: str) -> Metric:
    return Metric(
        f"step_seconds_{statistic}",
        "s",
        "lower",
        lambda source: step_times.trial_seconds(source.trial, statistic),
        needs="step times, which the first release and Apple GPUs do not record",
        has_section=True,
    )


def _mfu(source: MetricSource) -> float | None:
    """Return the MFU, unless it is above 100%, which means that the peak or the FLOP count is wrong."""
    mfu = efficiency.trial_mfu(source.trial, source.peaks, has_layout=bool(source.case.layout))
    return mfu if mfu is not None and mfu <= 1 else None


def _compile_seconds(source: MetricSource) -> float | None:
    return max(measurement.compile_seconds or 0.0 for measurement in source.trial.measurements) or None


def _final_accuracy(source: MetricSource) -> float | None:
    """Return the accuracy after the last epoch.

    A trial that stops at a target has none, since its last accuracy only repeats the target.
    """
    training = source.trial.measurements[0].training
    return training.curve[-1].accuracy if training and training.curve and source.plan.epochs else None


def _at_target(source: MetricSource) -> Checkpoint | None:
    training, target = source.trial.measurements[0].training, source.plan.target_accuracy
    return accuracy.first_at_target(training, target) if training and target else None


def _checkpoint_metric(name: str, unit: str, better: Direction, needs: str) -> Metric:
    def read(source: MetricSource) -> float | None:
        return getattr(source.checkpoint_figures, name) if source.checkpoint_figures else None

    return Metric(name, unit, better, read, f"the checkpoint probe{needs}", has_section=True)


def _log_metric(name: str, unit: str, better: Direction, needs: str, has_section: bool = False) -> Metric:
    """Return a metric that only another program's output has."""
    return Metric(name, unit, better, lambda _: None, needs, has_section, in_logs=True, counts_items=False)


_NEEDS_SERVING = "the result of a serving benchmark that states it"
_NEEDS_NCCL = "a log of nccl-tests"
_NEEDS_ASYNC = ", with a PyTorch and enough memory for an asynchronous save"
_NEEDS_TARGET = "a run with --target-accuracy in which every seed reaches the target"

RATE = Metric(
    RATE_NAME,
    "{items}/s",
    "higher",
    lambda source: source.rate,
    needs="a case that is ok",
    has_section=True,
    improved="faster",
    regressed="slower",
)
_TABLE = (
    RATE,
    Metric("step_seconds", "s", "lower", _step_seconds, needs="a timed window of at least one step"),
    *map(_step_time_metric, ("p50", "p99", "max")),
    Metric(
        "peak_memory_bytes",
        "bytes",
        "lower",
        lambda source: efficiency.peak_memory_bytes(source.trial.measurements),
        needs="a framework that reports its peak memory on this device",
        differs_on_cpu=True,
    ),
    Metric(
        "mfu",
        "fraction",
        "higher",
        _mfu,
        needs="an accelerator whose peak is in the table of cards or in the site file, and is not exceeded",
        in_logs=True,
        has_section=True,
    ),
    Metric(
        "device_joules_per_item",
        "J/item",
        "lower",
        lambda source: usage.device_joules_per_item(source.case, source.trial),
        needs="telemetry from an accelerator that reports its power",
        has_section=True,
    ),
    Metric(
        "cpu_joules_per_item",
        "J/item",
        "lower",
        lambda source: usage.cpu_joules_per_item(source.case, source.trial),
        needs="permission to read the CPU's energy counters (RAPL) in /sys/class/powercap",
        has_section=True,
        differs_on_cpu=True,
    ),
    Metric(
        "compile_seconds",
        "s",
        "lower",
        _compile_seconds,
        needs="a case that compiles its model, such as one with --tuning compiled",
    ),
    Metric(
        "accuracy",
        "fraction after epoch {plan.epochs:g}",
        "higher",
        _final_accuracy,
        needs="a run with --epochs",
        has_section=True,
    ),
    Metric(
        "seconds_to_target",
        "s to accuracy {plan.target_accuracy:g}",
        "lower",
        lambda source: point.seconds if (point := _at_target(source)) else None,
        needs=_NEEDS_TARGET,
        has_section=True,
    ),
    Metric(
        "steps_to_target",
        "steps to accuracy {plan.target_accuracy:g}",
        "lower",
        lambda source: point.steps if (point := _at_target(source)) else None,
        needs=_NEEDS_TARGET,
        has_section=True,
    ),
    _checkpoint_metric(
        "restore_rate", "GB/s", "higher", ", with reads that no cache is known to have served"
    ),
    _checkpoint_metric("stall_seconds", "s", "lower", ""),
    _checkpoint_metric("async_stall_seconds", "s", "lower", _NEEDS_ASYNC),
    _checkpoint_metric("async_save_seconds", "s", "lower", _NEEDS_ASYNC),
    _log_metric("rate_per_rank", "{items}/s", "higher", "a log of torchtitan"),
    _log_metric("sample_rate", "samples/s", "higher", "a log of Megatron-LM, or MLPerf's with a throughput"),
    _log_metric("token_rate", "tokens/s", "higher", "a log of Megatron-LM or a Trainer that counts tokens"),
    _log_metric("reserved_memory_bytes", "bytes", "lower", "a log of torchtitan"),
    _log_metric("time_to_train_seconds", "s", "lower", "a log of MLPerf Training"),
    *(
        _log_metric(f"{latency}_seconds_{statistic}", "s", "lower", _NEEDS_SERVING)
        for latency in ("ttft", "tpot")
        for statistic in ("mean", "p50", "p99")
    ),
    _log_metric("request_rate", "requests/s", "higher", _NEEDS_SERVING),
    _log_metric("goodput", "requests/s", "higher", "the result of vLLM's benchmark with --goodput"),
    _log_metric("out_of_place_rate", "GB/s", "higher", _NEEDS_NCCL, has_section=True),
    _log_metric("in_place_rate", "GB/s", "higher", _NEEDS_NCCL, has_section=True),
    _log_metric("call_seconds", "s", "lower", _NEEDS_NCCL, has_section=True),
)
METRICS = {metric.name: metric for metric in _TABLE}


def named_metric(name: str, better: Direction) -> Metric:
    """Return the metric of a stored name and direction, whether it is in the table or a suite defined it."""
    if (metric := METRICS.get(name)) and metric.better == better:
        return metric
    return _log_metric(name, "", better, "a command whose entry in the suite defines it")


def unknown_metric_message(name: str, own: Iterable[str] = ()) -> str:
    known = list(dict.fromkeys([*own, *METRICS]))
    hint = suggest(name[:80], known)
    choices = "" if "Choose from" in hint else f" Choose from: {', '.join(known)}."
    return f"unknown metric '{name:.80}'.{hint}{choices}"


def find_metric(name: str, place: str = "--metric", manifests: Iterable[Manifest] = ()) -> Metric:
    """Return the metric that a user named at this place, or raise UserError.

    It is one of the table, or one that the suite of one of these runs defines.
    """
    if (wanted := metric_name(name)) == RATE.name:
        return RATE
    own: dict[str, set[Direction]] = {}
    for manifest in manifests:
        for case in manifest.setup.cases if manifest.setup else ():
            for own_name, metric in own_metrics(case).items():
                own.setdefault(own_name, set()).add(metric.better)
    directions = own.get(wanted) or ({METRICS[wanted].better} if wanted in METRICS else set())
    if not directions:
        raise UserError(f"{place}: {unknown_metric_message(name, own)}")
    if len(directions) > 1:
        raise UserError(
            f"{place}: a higher {wanted} is better for one command and worse for another. "
            "Give the two metrics different names, or leave out the runs of one."
        )
    return named_metric(wanted, directions.pop())


def read_trial(source: MetricSource) -> dict[str, float]:
    """Return every metric that the trial has. Another program's trial has those that its output gave."""
    if observation := source.trial.observation:
        return {RATE.name: source.rate, **observation.metrics}
    metrics = METRICS.values() if source.trial.measurements else [RATE]
    values = {metric.name: metric.read(source) for metric in metrics}
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}


def summarise(
    case: Case, plan: Plan, rounds: Sequence[Mapping[str, float]], trials: Sequence[Trial] = ()
) -> dict[str, MetricEstimate]:
    """Estimate each metric that every round has. A median over only some rounds could flatter the case.

    `trials` are needed where a log adds to a unit. A metric is left out if its rounds differ in that.
    """
    own = {name: named_metric(name, metric.better) for name, metric in own_metrics(case).items()}
    logged = [trial.observation.metric_units for trial in trials if trial.observation]
    found = {}
    for name, metric in {**METRICS, **own}.items():
        if rounds and all(name in values for values in rounds):
            unit = metric.unit_for(case, plan)
            if len(units := {stated.get(name, unit) for stated in logged if name not in own} or {unit}) == 1:
                estimate = stats.median([values[name] for values in rounds])
                found[name] = MetricEstimate(**vars(estimate), unit=units.pop(), better=metric.better)
    return found
