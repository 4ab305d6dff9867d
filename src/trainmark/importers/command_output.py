"""Judges an external command that exited successfully by what its processes printed."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from trainmark.importers.lines import Bytes
from trainmark.importers.patterns import read_by_patterns
from trainmark.importers.registry import read_log
from trainmark.plan.cases import Case
from trainmark.plan.files.external_command import ExternalCommand
from trainmark.store.artifacts.observations import NCCL_TESTS, UNNAMED_UNITS, Observation, joined

_PRINT_ON_EACH_WORKER = ("sockeye", "mxnet")
_PRINT_A_PART_ON_EACH_RANK = ("megatron",)  # the first has the arguments, and the last has the iterations


def _invalid(observation: Observation, reason: str) -> Observation:
    return dataclasses.replace(observation, status="invalid", reason=reason, rate=None, metrics={})


def _scaled(observation: Observation, factor: float, ranks: int | None) -> Observation:
    readings = [(step, rate * factor) for step, rate in observation.readings]
    return dataclasses.replace(
        observation, rate=observation.rate and observation.rate * factor, readings=readings, ranks=ranks
    )


def _contradiction(observation: Observation, case: Case, device: str) -> str | None:
    """Return how the output contradicts the case that was run, or None if it does not."""
    axes = case.axes
    if observation.ranks not in (None, axes.ranks):
        return f"its output reports {observation.ranks} ranks, but {axes.ranks} were started"
    if axes.batch and observation.batch not in (None, axes.batch):
        return f"its output reports a batch of {observation.batch}, not {axes.batch}"
    if axes.precision and observation.precision not in (None, axes.precision):
        return f"its output reports the precision {observation.precision}, not {axes.precision}"
    if observation.device and (observation.device == "CPU") != (device == "cpu"):
        return f"its output says that it ran on the {observation.device}, and this run's device is {device}"
    if observation.unit.lower() not in (*UNNAMED_UNITS, case.definition.unit.lower()):
        return f"its output counts {observation.unit}, not {case.definition.unit}"
    if observation.cut_short and observation.tool not in _PRINT_ON_EACH_WORKER:
        return "its output ends before its result"
    return None


def _by_format(program: ExternalCommand, case: Case, logs: Sequence[Path]) -> Observation | None:
    supplied = {
        "batch": case.axes.batch,
        "ranks": program.format not in _PRINT_ON_EACH_WORKER and case.axes.ranks,
        "unit": program.counts,
        "workload": case.workload,
    }
    pieces = itertools.chain.from_iterable(
        itertools.chain([b"\n"] if index else [], Bytes(log)) for index, log in enumerate(logs)
    )
    found = read_log(logs[0].name, pieces, [str(program.format)], supplied)
    if program.format == NCCL_TESTS and len({(row.batch, row.setting) for row in found}) > 1:
        if not (of_batch := [row for row in found if row.batch == case.axes.batch]):
            return _invalid(
                found[0],
                "its output has several sizes, and none is the case's `batch` in kB. Set that to one of them",
            )
        found = of_batch
    if len(found) > 1:
        return _invalid(found[0], f"its output holds {len(found)} runs, but a trial must be one run")
    return next(iter(found), None)


def _metrics(found: Sequence[Observation], by_patterns: Sequence[Observation]) -> dict[str, float]:
    """Return the format's metrics and the suite's. Of several processes' values the median counts."""
    metrics = {}
    for observations in (found, by_patterns):
        for name in dict.fromkeys(name for observation in observations for name in observation.metrics):
            join = max if name == "reserved_memory_bytes" else statistics.median
            metrics[name] = join([one.metrics[name] for one in observations if name in one.metrics])
    return metrics


def _judge_ranks(program: ExternalCommand, case: Case, device: str, logs: Sequence[Path]) -> Observation:
    """Return one observation from the logs of processes that train together."""
    ranks, found, seen = case.axes.ranks, [], set()
    has_loss, patterned = False, []
    for log in logs:
        by_patterns, matched = read_by_patterns(program, log)
        seen |= matched
        has_loss = has_loss or bool(by_patterns.curve)
        patterned.append(by_patterns)
        observation: Observation | None = by_patterns
        if program.format and by_patterns.status != "invalid":
            is_shared = program.format in _PRINT_A_PART_ON_EACH_RANK
            is_read = is_shared and log != logs[0]
            observation = None if is_read else _by_format(program, case, logs if is_shared else [log])
        if observation and (observation.reading_count or observation.status != "failed" or program.format):
            found.append(observation)
    if not found:
        wanted = (
            f"{program.format} result" if program.format else f"'{program.rate or program.rate_per_rank}'"
        )
        return _invalid(
            Observation(program.format or "patterns", logs[0].name, 1), f"its output has no {wanted}"
        )
    first, rates = found[0], [observation.rate for observation in found if observation.rate]
    if bad := next((observation for observation in found if observation.status != "ok"), None):
        return bad
    if missing := [pattern for pattern in program.sanity if pattern not in seen]:
        return _invalid(first, f"its output has no '{missing[0]}', which its sanity check needs")
    if program.loss and not has_loss:
        return _invalid(first, f"its output has no loss like '{program.loss}'")
    for name, metric in program.metrics.items():
        if not any(name in observation.metrics for observation in patterned):
            return _invalid(first, f"its output has no {name} like '{metric.pattern}'")
    first = dataclasses.replace(first, metrics=_metrics(found if program.format else [], patterned))
    if program.rate_per_rank:
        first = _scaled(first, statistics.fmean(rates) * ranks / rates[0], None)
    elif first.tool in _PRINT_ON_EACH_WORKER:
        first = _scaled(first, sum(rates) / rates[0], sum(observation.ranks or 0 for observation in found))
    return _invalid(first, reason) if (reason := _contradiction(first, case, device)) else first


def judge_output(case: Case, device: str, logs: Sequence[Path]) -> Observation:
    """Return the status and rate of a command's trial. `logs` are those of its processes, in order."""
    program = case.definition.program
    assert program
    if case.axes.copies == 1:
        return _judge_ranks(program, case, device, logs)
    return joined([_judge_ranks(program, case, device, [log]) for log in logs])
