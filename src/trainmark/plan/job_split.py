"""Divides a plan into batch jobs and estimates them, on a login node that need not have a framework."""

import math
from dataclasses import dataclass, replace

from trainmark.errors import UserError
from trainmark.plan import selection
from trainmark.plan.cases import Case, slug
from trainmark.plan.checkpoints import uses_scratch
from trainmark.plan.estimates.card import USUAL_HOST_CARDS, Card, pick_card
from trainmark.plan.estimates.expected import assumed_size, expected_cases
from trainmark.plan.estimates.records import CaseEstimate, estimate_case
from trainmark.plan.files import cards
from trainmark.plan.files.site import JobOptions, format_time
from trainmark.plan.files.suite import Suite
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.limits import MAX_HOSTS
from trainmark.plan.options.plan import Plan, timing
from trainmark.plan.placement import Node

_FABRIC_SECONDS = 300.0  # assumed, for the tests between hosts
_PARITY_SECONDS = 300.0
_START_UP_SECONDS = 60.0
_CPU_CORES = 2  # enough for the cases of `scaling`
# Without --gpu, large models are timed as on this card. It is slow for them, so the job's limit errs long.
FALLBACK_CARD = "a100-sxm-80gb"
_STATE_BYTES = 16  # for each parameter: the weight, its gradient and AdamW's two moments


@dataclass(frozen=True)
class JobPlan:
    """One batch job: its part of the plan, its scheduler options, and its estimated length."""

    name: str
    plan: Plan
    options: JobOptions
    trials: int
    seconds: float
    cases: list[Case]  # as far as they are known without the hosts
    busy_nodes: int  # the most that any case uses
    estimates: list[CaseEstimate]  # for each case

    def ranks_of(self, case: Case) -> int | None:
        """Return a case's number of ranks, or None if that depends on hosts that are not known yet."""
        definition = case.definition
        fills_hosts = (
            definition.scales or definition.joins_ranks or definition.architecture or uses_scratch(definition)
        ) and not self.plan.ranks
        return None if fills_hosts and not _ranks_per_node(self.plan, self.options) else case.axes.ranks


def _ranks_per_node(plan: Plan, job: JobOptions) -> int | None:
    """Return the most ranks that a node of the job will take, or None if only the node can tell."""
    gpus = None if plan.device == "cpu" else job.gpus_per_node
    return min(filter(None, (plan.ranks_per_node, gpus)), default=None)


def _expected_cases(plan: Plan, suite: Suite, job: JobOptions, nodes: int, card: Card | None) -> list[Case]:
    """Return the cases that the job should have. With --each-host, they are those of one host."""
    gpus = None if plan.device == "cpu" else job.gpus_per_node
    slots = gpus or plan.ranks_per_node or _CPU_CORES
    node = (
        card.node("", slots, plan.ranks_per_node)
        if card
        else Node("", slots, ranks_per_node=plan.ranks_per_node)
    )
    hosts = [node] * (1 if plan.each_host else nodes)
    return expected_cases(plan, suite, hosts, "cuda" if gpus or card else "cpu")


def _may_fit_some_card(case: Case) -> bool:
    largest = max(card.memory_gb or 0 for card in cards.built_in().values()) * 2**30
    return bool(case.architecture and _STATE_BYTES * case.architecture.parameters < largest * case.axes.ranks)


def _estimates(
    plan: Plan, suite: Suite, job: JobOptions, nodes: int, cases: list[Case], card: Card | None
) -> list[CaseEstimate]:
    """Return each case's estimates. Without a card, the job chooses the layouts, so they are only of time."""
    times = timing(plan, assumed_size(plan))
    estimates = [estimate_case(case, times, card) for case in cases]
    if card:
        hosts = nodes if plan.each_host else 1
        return [
            replace(case, device_hours=case.device_hours and case.device_hours * hosts) for case in estimates
        ]
    if plan.device != "cpu" and any(case.architecture for case in cases):
        fallback = pick_card(FALLBACK_CARD, {})
        guessed = job.model_copy(update={"gpus_per_node": _ranks_per_node(plan, job) or USUAL_HOST_CARDS})
        try:
            guesses = _expected_cases(plan, suite, guessed, nodes, fallback)
        except UserError:  # the layout does not suit the guessed number of cards, and may suit the real one
            guesses = cases
        timed = {
            (case.workload, *case.varied.items()): estimate_case(
                replace(case, unsupported=None) if case.is_too_large and _may_fit_some_card(case) else case,
                times,
                fallback,
            )
            for case in guesses
            if case.architecture
        }
        estimates = [
            timed.get((case.workload, *case.varied.items()), estimate)
            for case, estimate in zip(cases, estimates, strict=True)
        ]
    return [
        CaseEstimate(None, None, None, estimate.estimated_seconds, estimate.device_hours, case.unsupported)
        for case, estimate in zip(cases, estimates, strict=True)
    ]


def _job_seconds(plan: Plan, cases: list[Case], estimates: list[CaseEstimate]) -> float:
    """Return the estimated length of a job that runs these cases one after another."""
    translated = {(case.workload, case.axes.framework) for case in cases if case.axes.framework != TORCH}
    parity = _PARITY_SECONDS * len(translated) if len(plan.framework) > 1 else 0.0
    return _START_UP_SECONDS + parity + sum(estimate.estimated_seconds for estimate in estimates)


def _require_room(plan: Plan, job: JobOptions, nodes: int) -> None:
    """Raise UserError if the job's nodes cannot take the largest number of ranks."""
    per_node, ranks = _ranks_per_node(plan, job), max(plan.ranks, default=1)
    if not per_node or ranks <= per_node * (1 if plan.each_host else nodes):
        return
    option = "--ranks-per-node" if per_node == plan.ranks_per_node else "--gpus-per-node"
    if plan.each_host:
        raise UserError(
            f"With --each-host, {ranks:,} ranks must fit on one node, and {option} is {per_node}. "
            "Lower --ranks."
        )
    raise UserError(
        f"{ranks:,} ranks do not fit: --nodes {nodes} with {option} {per_node} has room for "
        f"{nodes * per_node:,}. Give --nodes {math.ceil(ranks / per_node)}, or fewer ranks."
    )


def _busy_nodes(plan: Plan, job: JobOptions, cases: list[Case], nodes: int) -> int:
    """Return the most nodes that a case uses. Where a node's devices are unknown, each rank may take one."""
    ranks = max((case.axes.ranks for case in cases if not case.on_one_host), default=1)
    return nodes if plan.each_host else min(nodes, math.ceil(ranks / (_ranks_per_node(plan, job) or 1)))


def _by_nodes(plan: Plan, job: JobOptions, split: bool) -> dict[int, Plan]:
    per_node = plan.ranks_per_node or job.gpus_per_node
    if not split:
        needed = math.ceil(max(plan.ranks, default=1) / per_node) if per_node and not plan.each_host else 1
        if needed > 1 and plan.device != "cpu":
            # A whole node can have more GPUs than were asked for, and would then take the next one's ranks.
            plan = plan.model_copy(update={"ranks_per_node": per_node})
        return {job.nodes or needed: plan}
    if not (per_node and plan.ranks) or plan.each_host:
        raise UserError("--split needs --ranks with --gpus-per-node or --ranks-per-node, and no --each-host.")
    grouped: dict[int, list[int]] = {}
    for ranks in plan.ranks:
        grouped.setdefault(math.ceil(ranks / per_node), []).append(ranks)
    if job.nodes and max(grouped) > job.nodes:
        raise UserError(f"{max(plan.ranks)} ranks need {max(grouped)} nodes, more than --nodes {job.nodes}.")
    # As in one job, a rank gets the same cores at every count, and one rank runs alone.
    same = {"ranks_per_node": per_node, "copies": 1 if len(plan.ranks) > 1 else plan.copies}
    return {nodes: plan.model_copy(update={**same, "ranks": ranks}) for nodes, ranks in grouped.items()}


def divide(plan: Plan, suite: Suite, job: JobOptions, split: bool, card: Card | None = None) -> list[JobPlan]:
    """Return a job for each partition, and with `split` for each number of nodes."""
    if card and not _ranks_per_node(plan, job):
        raise UserError("--gpu needs the number of cards in a node. Give --gpus-per-node.")
    if plan.each_host and len(job.partition) > 1:
        raise UserError("--each-host compares hosts of the same kind. Submit each partition on its own.")
    if plan.tests_accuracy and not job.time:
        raise UserError("How long training to an accuracy takes cannot be estimated. Give --time.")
    if not job.time and any(entry.command for entry in selection.select(plan, suite).values()):
        raise UserError("How long an external command or a script takes cannot be estimated. Give --time.")
    job_plans = []
    for partition in [[name] for name in job.partition] or [[]]:
        for nodes, plan_part in _by_nodes(plan, job, split).items():
            if nodes > MAX_HOSTS:
                raise UserError(f"{nodes:,} nodes are over the limit of {MAX_HOSTS:,} hosts. Check --ranks.")
            _require_room(plan_part, job, nodes)
            cases = _expected_cases(plan_part, suite, job, nodes, card)
            estimates = _estimates(plan_part, suite, job, nodes, cases, card)
            trials = len(cases) * timing(plan_part, assumed_size(plan_part)).rounds
            seconds, busy = (
                _job_seconds(plan_part, cases, estimates) + _FABRIC_SECONDS * (suite.accepts and nodes > 1),
                _busy_nodes(plan_part, job, cases, nodes),
            )
            time = job.time or format_time(300 * math.ceil(1.5 * seconds / 300 + 1))
            name = "-".join([*map(slug, partition), f"{nodes}n"])
            options = job.model_copy(update={"nodes": nodes, "time": time, "partition": partition})
            job_plans.append(JobPlan(name, plan_part, options, trials, seconds, cases, busy, estimates))
    return job_plans
