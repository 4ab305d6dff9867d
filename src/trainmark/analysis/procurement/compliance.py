"""How a bid's run departs from the plan that the buyer handed out."""

import dataclasses
import math
from collections.abc import Iterator

from trainmark.analysis.procurement.bid_modules import module_departures
from trainmark.analysis.report import is_complete
from trainmark.analysis.verification import first_failure, verify
from trainmark.errors import UserError
from trainmark.plan import digests, expansion, selection
from trainmark.plan.cases import Case
from trainmark.plan.checkpoints import uses_scratch
from trainmark.plan.files.suite import Suite
from trainmark.plan.options.plan import Plan, timing
from trainmark.plan.placement import make_node
from trainmark.store.records import Run, Setup
from trainmark.system.device import default_size
from trainmark.worker.protocol import Description
from trainmark.worker.status import Status

_MIN_WINDOW_SHARE = 0.25


def _work_of(case: Case, plan: Plan) -> tuple[object, ...]:
    axes = dataclasses.replace(case.axes, stack="", host=None)  # the software is the vendor's to choose
    axes = dataclasses.replace(axes, batch=0) if axes.largest_batch else axes
    fills_job = case.definition.joins_ranks or uses_scratch(case.definition)
    axes = dataclasses.replace(axes, ranks=0) if fills_job and not plan.ranks else axes
    return (
        case.workload,
        tuple(value for name, value in vars(axes).items() if name not in case.chosen),  # so is an open layout
        case.definition.architecture,
        case.weight,
        case.definition.digest or repr(case.definition),
        case.strategy_digest,
    )


def _cases(plan: Plan, suite: Suite, setup: Setup) -> Iterator[str]:
    """Yield the differences between the bid's cases and the plan, expanded again for the bid's hardware."""
    definitions = {case.definition.digest: case.definition for case in setup.cases}

    def describe(path: str) -> Description:
        known = definitions.get(selection.file_digest(path))
        if not known:
            return Description()
        fields = (known.unit, known.batch, known.precision, known.reads)
        return Description(
            *fields, has_tensor_parallel_plan=known.has_tensor_parallel_plan, trains=known.trains
        )

    assert setup.platform
    try:
        node = make_node("", setup.platform, setup.device, None, plan.ranks_per_node)
        selected = selection.define(
            selection.select(plan, suite), suite, setup.platform.software.classifiers, describe
        )
        ranks = max((case.axes.ranks for case in setup.cases if case.layout), default=1)
        nodes = [node] * (1 if plan.each_host else math.ceil(ranks / max(1, node.slots)))
        expected = expansion.expand(selected, plan, setup.size, setup.device, nodes, setup.sources)
    except (KeyError, UserError):
        yield "it did not run the plan's workloads on the plan's data"
        return
    wanted, ran = ({_work_of(case, plan): case.id for case in cases} for cases in (expected, setup.cases))
    yield from (f"{name} is missing or was changed" for work, name in wanted.items() if work not in ran)
    yield from (
        f"{name} is not in the plan"
        for work, name in ran.items()
        if work not in wanted and name not in wanted.values()
    )


def _trials(run: Run, setup: Setup) -> Iterator[str]:
    """Yield the problems of the bid's trials. Each is verified again, whatever status was recorded."""
    times = setup.timing
    for case in setup.cases:
        for trial in run.trials[case.id]:
            windows = [measurement.window for measurement in trial.measurements]
            if trial.ending.status != Status.OK:
                yield f"{case.id} is {trial.ending.status}: {trial.ending.reason}"
            elif case.definition.program and not case.definition.is_script:
                continue
            elif reason := first_failure(verify(case, setup.device, trial.measurements)):
                yield f"{case.id} is recorded as ok, but {reason}"
            elif any(
                window.steps < times.steps
                if times.steps
                else window.seconds < _MIN_WINDOW_SHARE * times.window_seconds
                for window in windows
            ):
                yield f"{case.id} has a window that is shorter than the plan's"


def find_departures(plan: Plan, suite: Suite, run: Run, worker: str, buyers_worker: str) -> list[str]:
    """Return a description of each way in which a run does not follow the plan.

    `worker` and `buyers_worker` are the digests of the code in the run's folder and of the buyer's code.
    """
    manifest, setup = run.manifest, run.manifest.setup
    if setup is None:
        return ["the run never began"]
    if setup.is_imported:
        return ["it was imported, so it is unverified and was not run from the plan"]
    wanted, given = digests.measured_options(plan), digests.measured_options(manifest.plan)
    found = [
        f"{name} is {given[name]}, not the plan's {'default' if value is None else value}"
        for name, value in wanted.items()
        if given[name] != value
    ]
    if digests.suite_digest(manifest.suite) != digests.suite_digest(suite):
        found.append(f"its suite ({manifest.suite.name} {manifest.suite.version}) is not the plan's")
    if worker != manifest.digests.get("worker"):
        found.append("its copy of the worker was edited after the run began")
    elif worker != buyers_worker:
        found.append(f"its worker (trainmark {manifest.trainmark}) is not this trainmark's")
    size = plan.size or default_size(setup.device)
    if setup.size != size or plan.device not in ("auto", setup.device):
        found.append(f"it ran at size {setup.size} on {setup.device}, not at {size} on {plan.device}")
    expected_timing = dataclasses.replace(
        timing(plan, setup.size), timeout_seconds=setup.timing.timeout_seconds
    )
    found += ["its rounds or windows are not the plan's"] if setup.timing != expected_timing else []
    found += ["the run is not complete"] if not is_complete(run) else []
    found += ["cases were run again with --retry-failed"] if run.attempts else []
    found += [f"its record {name} is missing" for name in run.missing_records]  # it may have told of a retry
    found += module_departures(plan, suite, run, setup)
    return list(dict.fromkeys([*found, *_cases(plan, suite, setup), *_trials(run, setup)]))
