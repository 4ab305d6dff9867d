"""Which stage of a case's input takes the time, and where its reads came from."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainmark.analysis import stats
from trainmark.analysis.finding import Finding, if_above
from trainmark.plan.cases import Case
from trainmark.store.records import Trial
from trainmark.worker.protocol import Pipeline

MAX_WAIT = 0.2
_MAX_SHARE_IF_CACHED, _MIN_SHARE_IF_UNCACHED = 0.1, 0.9


@dataclass(frozen=True)
class Input:
    """Statistics of a case's input pipeline.

    They are medians over the rounds, for the rank that waited longest for input in each round.
    """

    format: str
    decoder: str
    resizer: str
    threads: int
    stages: dict[str, float]  # each one's share of the pipeline's time
    slowest_stage: str
    bytes_per_second: float  # of all ranks
    storage_share: float | None  # of the bytes read, those that the page cache did not have
    served_by: str | None  # "page cache", "storage" or "both"


def _shares(pipeline: Pipeline) -> dict[str, float]:
    total = sum(pipeline.stage_seconds.values()) or 1.0
    return {stage: seconds / total for stage, seconds in pipeline.stage_seconds.items()}


def wait_shares(trials: Sequence[Trial]) -> list[float]:
    """Return for each round the largest share of its window that a process spent waiting for input."""
    return [
        max(process.window.wait_seconds / process.window.seconds for process in trial.measurements)
        for trial in trials
    ]


def _pipelines(trials: Sequence[Trial]) -> list[Pipeline]:
    """Return for each round that read data the pipeline of the rank that waited longest."""
    worst = [
        max(trial.measurements, key=lambda measurement: measurement.window.wait_seconds).pipeline
        for trial in trials
    ]
    return [pipeline for pipeline in worst if pipeline and pipeline.bytes_read]


def summarise(trials: Sequence[Trial]) -> Input | None:
    """Return the statistics of a case's input pipeline, or None if it read no data."""
    pipelines = _pipelines(trials)
    if not pipelines:
        return None
    first, shares = pipelines[0], [_shares(pipeline) for pipeline in pipelines]
    stages = {stage: statistics.median(by_stage[stage] for by_stage in shares) for stage in shares[0]}
    fetched = [
        min(1.0, pipeline.storage_bytes / pipeline.bytes_read)
        for pipeline in pipelines
        if pipeline.storage_bytes is not None
    ]
    storage = served_by = None
    if fetched:
        storage = statistics.median(fetched)
        served_by = (
            "page cache"
            if max(fetched) < _MAX_SHARE_IF_CACHED
            else "storage"
            if min(fetched) > _MIN_SHARE_IF_UNCACHED
            else "both"
        )
    rates = [
        sum(
            measurement.pipeline.bytes_read / measurement.window.seconds
            for measurement in trial.measurements
            if measurement.pipeline
        )
        for trial in trials
    ]
    slowest = max(stages, key=stages.__getitem__)
    return Input(
        first.format,
        first.decoder,
        first.resizer,
        first.threads,
        stages,
        slowest,
        statistics.median(rates),
        storage,
        served_by,
    )


def _advice(case: Case, summary: Input, device: str) -> str:
    if summary.slowest_stage == "reading" and summary.served_by == "page cache":
        return (
            "The page cache had the data, so it is not the storage. Try `trainmark data convert --to shards`."
        )
    if summary.slowest_stage == "reading":
        if summary.format in ("folder", "list"):
            return "Try faster or node-local storage, or larger files: `trainmark data convert --to shards`."
        rewrite = (
            ", or encoded images: `trainmark data convert --to hdf5`" if summary.format == "hdf5" else ""
        )
        return f"Try faster or node-local storage{rewrite}."
    if summary.slowest_stage == "copying":
        return "Check the device's PCIe link, and that the rank's cores are near it."
    if case.axes.loader == "stock":
        return "Try --loader fast."
    if summary.slowest_stage == "decoding" and summary.decoder == "pillow":
        return "Colour JPEGs decode faster with simplejpeg in the stack. Otherwise give each rank more cores."
    on_gpu = ", or --loader gpu" if device == "cuda" and case.axes.loader == "fast" else ""
    return f"Try more cores for each rank, or smaller images{on_gpu}."


def _cause(case: Case, summary: Input, trials: Sequence[Trial], device: str) -> str:
    """Name the slowest stage and its cure, unless the rounds disagree on which it is."""
    shares, slowest = [_shares(pipeline) for pipeline in _pipelines(trials)], summary.slowest_stage
    is_slowest = all(
        stats.is_above([by_stage[slowest] - by_stage[stage] for by_stage in shares], 0.0, len(summary.stages))
        for stage in summary.stages
        if stage != slowest
    )
    if is_slowest or len(trials) == 1:  # the finding itself says that one round cannot tell
        return f"The slowest stage is {slowest}. {_advice(case, summary, device)} "
    return "No stage is clearly the slowest. "


def findings(case: Case, summary: Input | None, trials: Sequence[Trial], device: str) -> Iterator[Finding]:
    """Yield a warning if the case is input-bound, or if --cold cannot be shown to have worked."""
    if case.definition.has_model:
        cause = _cause(case, summary, trials, device) if summary else ""
        yield from if_above(
            wait_shares(trials),
            MAX_WAIT,
            "input-bound",
            f"The step waited for input for over {MAX_WAIT:.0%} of its time.",
            f"{cause}--data synthetic gives the rate with no input cost.",
        )
    if summary and case.axes.cold and summary.served_by != "storage":
        yield Finding(
            "not cold",
            "Despite --cold, the page cache served some reads. "
            "A data set stays cached if it is stored in memory or if other processes read it."
            if summary.served_by
            else "This file system does not count its reads, so --cold cannot be shown to have worked.",
        )
