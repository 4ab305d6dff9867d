"""What a reader should know before trusting a rate. None of these fails a case."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from trainmark.analysis import external, packages
from trainmark.analysis.diagnosis import (
    host_bound,
    other_load,
    placeholders,
    scripts,
    stragglers,
    suspensions,
    techniques,
    workload_checks,
)
from trainmark.analysis.diagnosis.fitting import describe_fit
from trainmark.analysis.finding import Finding, if_above
from trainmark.analysis.metrics import (
    checkpoints,
    communication,
    efficiency,
    input_pipeline,
    layouts,
    soak,
    step_times,
)
from trainmark.analysis.results import CaseResult
from trainmark.plan.cases import Case
from trainmark.plan.options.hostlist import fold
from trainmark.plan.options.plan import Plan
from trainmark.store.layout import BUNDLES
from trainmark.store.records import Run, Setup, Trial
from trainmark.system.cores import MORE_CORES, describe_shortage
from trainmark.system.differences import between_hosts
from trainmark.worker.status import Status

MAX_DRIFT = 0.1
_MIN_SECONDS_FOR_DRIFT = 2.0


def _core_findings(trials: Sequence[Trial]) -> Iterator[tuple[str, str]]:
    for trial in trials:
        for host, processes in collections.Counter(member.host for member in trial.members).items():
            if processes > (cores := trial.ending.usable_cores.get(host, processes)):
                shortage = describe_shortage(processes, cores)
                yield "few cores", f"On one host {shortage}, so the rate may be too low. {MORE_CORES}"


def _rank_findings(
    result: CaseResult, trials: Sequence[Trial], rdma_hosts: set[str]
) -> Iterator[tuple[str, str]]:
    hosts = set(result.hosts)
    seen = {rank.member.host for trial in trials for rank in trial.measurements if rank.has_rdma}
    have_rdma = hosts - seen <= rdma_hosts
    if len(hosts) > 1 and have_rdma and any(name.endswith("/Socket") for name in result.transports):
        yield (
            "sockets",
            "Gradients went through TCP sockets, although the hosts have RDMA devices. "
            "With NCCL, check that the stack has libibverbs or the network's plugin.",
        )


def _host_findings(result: CaseResult) -> Iterator[tuple[str, str]]:
    if result.status == Status.OK and len({tuple(round_result.hosts) for round_result in result.rounds}) > 1:
        used = "; ".join(dict.fromkeys(fold(round_result.hosts) for round_result in result.rounds))
        yield "hosts", f"The rounds ran on different hosts: {used}."


def _drift_findings(trials: Sequence[Trial]) -> Iterator[Finding]:
    windows = [trial.measurements[0].window for trial in trials]
    drifts = [
        window.drift
        for window in windows
        if window.drift is not None and window.seconds >= _MIN_SECONDS_FOR_DRIFT
    ]
    for sign, moved in ((1, "rose"), (-1, "fell")):
        yield from if_above(
            [sign * drift for drift in drifts],
            MAX_DRIFT,
            "drift",
            f"The rate {moved} by over {MAX_DRIFT:.0%} within a window.",
            "Try longer windows with --seconds.",
        )


def _measured_findings(
    case: Case, result: CaseResult, trials: Sequence[Trial], device: str, parallel_cases: int
) -> Iterator[Finding]:
    """Yield the findings that rest on noisy figures. Each is `unclear` unless its interval supports it."""
    yield from communication.findings(case, result.communication, trials)
    yield from _drift_findings(trials)
    yield from step_times.findings(trials)
    yield from host_bound.findings(case, trials)
    yield from input_pipeline.findings(case, result.input, trials, device)
    yield from stragglers.findings(case, trials, parallel_cases)


def _case_findings(case: Case, result: CaseResult, trials: Sequence[Trial]) -> Iterator[tuple[str, str]]:
    yield from soak.findings(result.soak)
    yield from checkpoints.findings(result.checkpoints)
    yield from efficiency.findings(result.efficiency)
    yield from _core_findings(trials)
    yield from techniques.findings(trials)
    if any(measurement.emulated for trial in trials for measurement in trial.measurements):
        yield "emulated", f"This processor emulates {case.axes.precision}, which is far slower than native."
    first = trials[0].measurements[0]
    if first.applied.get("cudnn_recurrent") is False:
        yield (
            "recurrent",
            "Recurrent layers ran without cuDNN, which autocast would run in fp16. That is usually slower.",
        )
    if (
        first.member.device != "cpu"
        and first.applied.get("loss_scaling")
        and not first.applied.get("fused_optimizer")
        and first.parts
    ):
        is_own = "optimizers" in first.applied
        cause = "The optimizer is not fused" if is_own else "This PyTorch has no fused optimizer here"
        yield "synchronises", f"{cause}, so loss scaling waits for the device."
    if len({trial.measurements[0].threads for trial in trials}) > 1:
        yield "threads", "The rounds ran with different numbers of threads."
    if names := sorted(
        {name for trial in trials for measurement in trial.measurements for name in measurement.unreadable}
    ):
        yield "unreadable", f"Images that could not be read were skipped: {', '.join(names[:5])}."


def _changed_variables(run: Run, numbers: set[int]) -> Iterator[str]:
    """Yield the environment variables that differed between these invocations.

    An invocation records those of the first stack. Editing the site file can change those of another stack.
    """
    series = [[invocation.environment for invocation in run.legs if invocation.number in numbers]]
    for stack in list(run.platforms)[1:]:
        seen = (survey.platforms.get(stack) for survey in run.surveys)
        series.append([next(iter(hosts.values())).host.environment for hosts in seen if hosts])
    for stack in run.platforms:
        seen = (survey.platforms.get(stack) for survey in run.surveys)
        series.append([next(iter(hosts.values())).software.variables or {} for hosts in seen if hosts])
    for environments in series:
        names = {name for environment in environments for name in environment}
        yield from (
            name for name in names if len({environment.get(name) for environment in environments}) > 1
        )


def _lost_record_findings(run: Run) -> Iterator[Finding]:
    for state, names in (("damaged", run.damaged_records), ("missing", run.missing_records)):
        is_due = any(name in run.unrepaired_records for name in names)
        if names:
            yield Finding(
                "damaged",
                f"These records are {state}, so what they held is not in this report: {', '.join(names)}. "
                "No rate depends on them."
                + (" Restore them, or use --resume to repeat the checks of hosts and parity." * is_due),
            )
    for attempt in (attempt for attempt in run.attempts if not attempt.cases):
        yield Finding("retried", f"Start {attempt.leg} ran failed cases again. Their first results are lost.")


def _run_findings(run: Run, setup: Setup) -> Iterator[Finding]:
    if setup.device == "cpu" and run.manifest.plan.device == "auto" and not setup.is_imported:
        yield Finding("device", "No accelerator is present or allocated, so this run measured the CPU.")
    numbers = {trial.leg for outlines in run.outlines.values() for trial in outlines}
    if len(numbers) > 1:
        yield Finding("resumed", f"The run was resumed: its trials come from {len(numbers)} separate starts.")
        if (
            len(
                jobs := dict.fromkeys(
                    invocation.allocation for invocation in run.legs if invocation.number in numbers
                )
            )
            > 1
        ):
            names_of_jobs = ", ".join(job or "none" for job in jobs)
            yield Finding("allocations", f"The rounds come from different allocations: {names_of_jobs}.")
        if changed := sorted({*_changed_variables(run, numbers)}):
            yield Finding("resumed", f"These variables differed between the starts: {', '.join(changed)}.")
    for stack, platforms in run.platforms.items():
        for text in between_hosts(platforms, packages.imported(run, stack)):
            yield Finding("unlike hosts", f"Stack {stack} is not the same everywhere: {text}.")
    if run.manifest.plan.each_host or any(case.axes.ranks > 1 for case in setup.cases):
        for note in dict.fromkeys(note for invocation in run.legs for note in invocation.launch_notes):
            yield Finding("launch", note)
    given = {host for invocation in run.legs for host in invocation.hosts}
    if any(len(invocation.hosts) > 1 for invocation in run.legs) and not run.manifest.plan.each_host:
        used = {member.host for trials in run.trials.values() for trial in trials for member in trial.members}
        if used and max(case.axes.ranks for case in setup.cases) == 1:
            yield Finding("idle hosts", f"No case used {fold(given - used)}. Give --ranks or --each-host.")
    if run.checks and not any(platform.software.packages.get("torch") for platform in setup.stacks.values()):
        yield Finding(
            "unchecked", "No stack has PyTorch, so the devices' arithmetic and the links were not checked."
        )
    largest_batches: dict[str, set[int]] = collections.defaultdict(set)
    for case in (case for case in setup.cases if case.axes.largest_batch):
        largest_batches[case.workload].add(case.axes.batch)
    for workload, batches in largest_batches.items():
        if len(batches) > 1:
            yield Finding(
                "batches",
                f"The cases of {workload} found different largest batches "
                f"({', '.join(map(str, sorted(batches)))}), "
                "so their ratios include what the batch itself does.",
            )
    for attempt in run.attempts:
        for first in attempt.cases if not attempt.hosts else []:
            yield Finding(
                "retried", f"It was run again. At first it was {first.status}: {first.reason}.", [first.case]
            )
    if run.damaged_trials:
        has_bundle = any(name.startswith(BUNDLES) for name in run.damaged_trials)
        damaged, *others = run.damaged_trials
        what = "trials or bundles of trials" if has_bundle else "trials"
        yield Finding(
            "damaged",
            (
                f"{len(run.damaged_trials):,} {what} have damaged files and are left out, such as {damaged}. "
                if others
                else f"{damaged} is damaged, and its results are left out. "
            )
            + ("Import the logs again." if setup.is_imported else "--resume runs them again."),
        )
    yield from _lost_record_findings(run)


@dataclass(frozen=True)
class Surroundings:
    """What the findings on one case need to know of the whole run."""

    plan: Plan
    device: str
    cpus_by_host: dict[str, int]
    rdma_hosts: set[str]
    parallel_cases: int  # that have a rate and several processes

    @classmethod
    def of(cls, run: Run, setup: Setup) -> "Surroundings":
        hosts = [pair for by_host in run.platforms.values() for pair in by_host.items()]
        statuses = {case: {trial.status for trial in trials} for case, trials in run.outlines.items()}
        return cls(
            run.manifest.plan,
            setup.device,
            {host: len(platform.host.cpus) for host, platform in hosts},
            {host for host, platform in hosts if platform.host.rdma_devices},
            sum(case.processes > 1 and statuses[case.id] == {Status.OK} for case in setup.cases),
        )


def of_case(case: Case, result: CaseResult, trials: Sequence[Trial], around: Surroundings) -> list[Finding]:
    """Return the findings about one case, each once."""
    case_findings = [("memory", describe_fit(case.fit))] if case.fit else []
    case_findings += layouts.findings(case)
    case_findings += placeholders.findings(case, result)
    case_findings += suspensions.findings(trials)
    measured: list[Finding] = []
    if result.is_unverified:
        is_watched = not (case.definition.program and case.definition.program.starts_ranks)
        case_findings += external.findings(case, result.observations, around.plan)
        if is_watched and result.status == Status.OK:
            measured += other_load.findings(trials, around.cpus_by_host)
    elif result.status == Status.OK:
        measured += other_load.findings(trials, around.cpus_by_host)
        measured += _measured_findings(case, result, trials, around.device, around.parallel_cases)
        case_findings += _case_findings(case, result, trials)
        case_findings += workload_checks.findings(case, trials)
        case_findings += scripts.findings(case, trials, around.plan)
        case_findings += _rank_findings(result, trials, around.rdma_hosts)
    stated = [Finding(kind, message) for kind, message in (*case_findings, *_host_findings(result))]
    return list({(found.kind, found.message): found for found in (*measured, *stated)}.values())


def find(run: Run, setup: Setup, by_case: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Return the findings about a run and its cases. Cases with the same finding share one entry."""
    grouped: dict[tuple[str, str], Finding] = {}
    for case, case_findings in by_case.items():
        for finding in case_findings:
            if (key := (finding.kind, finding.message)) not in grouped:
                grouped[key] = replace(finding, cases=[])
            grouped[key].cases.append(case)
    return [*_run_findings(run, setup), *grouped.values()]
