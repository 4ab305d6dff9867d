"""Measures whether the other frameworks compute what PyTorch does. It always runs on the CPU."""

import dataclasses
import shutil
from collections.abc import Callable, Iterable, Iterator

from trainmark.errors import UserError
from trainmark.launch import planning
from trainmark.launch.agents.inventory import Inventory
from trainmark.launch.agents.pool import temporary_agent_pool
from trainmark.launch.agents.worker_group import Failure
from trainmark.launch.cluster import find_cluster
from trainmark.launch.preflight.tracing import refuse, tracing_spec
from trainmark.plan.cases import Case
from trainmark.plan.files.suite import load_suite
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.plan import Plan
from trainmark.store.records import ParityEvidence, Setup
from trainmark.worker.protocol import Distances, RankPlacement
from trainmark.worker.status import Status

_MAX_BATCH = 4
_MIN_SECONDS = 3600.0  # fp64 is slow, and a timed trial's limit says nothing of it
Say = Callable[[str], None]


def _measure(
    inventory: Inventory, setup: Setup, plan: Plan, cases: list[Case], say: Say
) -> Iterator[ParityEvidence]:
    pool, seconds = inventory.pool, max(_MIN_SECONDS, setup.timing.timeout_seconds)
    folder, first = pool.scratch / "parity", cases[0]
    spec = tracing_spec(first, 1, setup, plan, inventory)
    spec = dataclasses.replace(spec, batch=min(spec.batch, _MAX_BATCH), network=str(folder))
    say(f"Parity of {first.workload}: the reference in PyTorch")
    reference = pool.ask_one(
        Distances, "write_reference", pool.driver_place, {"spec": dataclasses.asdict(spec)}, seconds
    )
    if isinstance(reference, Failure) and reference.status == Status.UNSUPPORTED and plan.workloads:
        raise refuse(first, reference)
    for case in cases:
        axes, stack = case.axes, pool.cluster.home(case.axes)
        places = [
            place
            for place in inventory.usable
            if place[0] == stack and not inventory.why_no_framework(place, axes.framework, "cpu")
        ]
        if not places:
            continue  # the case cannot run either
        answer = reference
        if isinstance(reference, Distances):
            say(f"Parity of {case.workload}: {axes.framework}")
            arguments = {
                "spec": dataclasses.asdict(dataclasses.replace(spec, framework=axes.framework)),
                "seat": dataclasses.asdict(
                    RankPlacement(threads=inventory.platforms[places[0]].host.usable_cores)
                ),
            }
            answer = pool.ask_one(Distances, "parity", places[0], arguments, seconds, fresh=True)
        identity = case.workload, axes.framework, axes.stack, axes.data, axes.size, spec.batch
        if isinstance(answer, Failure) or isinstance(reference, Failure):
            yield ParityEvidence(
                *identity, None, None, answer.reason if isinstance(answer, Failure) else None, axes.params
            )
        else:
            yield ParityEvidence(*identity, reference, answer, params=axes.params)
    shutil.rmtree(folder, ignore_errors=True)


def check_parity(
    inventory: Inventory, setup: Setup, plan: Plan, cases: Iterable[Case], say: Say
) -> list[ParityEvidence]:
    """Measure parity once for each model, framework and stack among the cases."""
    networks: dict[tuple[str, str, str], dict[tuple[str, str], Case]] = {}
    for case in cases:
        if case.axes.framework != TORCH:
            model_cases = networks.setdefault((case.workload, case.axes.data, case.axes.params), {})
            model_cases.setdefault((case.axes.framework, case.axes.stack), case)
    return [
        evidence
        for model_cases in networks.values()
        for evidence in _measure(inventory, setup, plan, [*model_cases.values()], say)
    ]


def check_models(asked: Plan, say: Say) -> tuple[list[ParityEvidence], list[str]]:
    """Measure parity on this host. Return the evidence, and the reasons that frameworks were left out.

    If the plan names no framework, those that work are used.
    """
    kept = {name: getattr(asked, name) for name in ("workloads", "size", "data", "stack", "seed", "site")}
    wanted = [name for name in asked.framework or ["jax", "tensorflow"] if name != TORCH]
    plan = Plan().model_copy(update={**kept, "device": "cpu", "ranks": [1], "framework": wanted})
    suite, cluster = load_suite(plan.suite), find_cluster(plan, here=True)
    with temporary_agent_pool(cluster, planning.input_folders(plan, suite)) as pool:
        inventory = Inventory(pool)
        missing = {} if asked.framework else {name: inventory.why_nowhere(name, "cpu") for name in wanted}
        reasons = [f"{why}." for why in missing.values() if why]
        if len(reasons) == len(wanted):
            raise UserError(f"There is no other framework to compare with PyTorch. {' '.join(reasons)}")
        plan = plan.model_copy(update={"framework": [name for name in wanted if not missing.get(name)]})
        setup = planning.make_setup(plan, suite, inventory)
        if without_model := [case.workload for case in setup.cases if not case.definition.trains]:
            raise UserError(f"{without_model[0]} trains no model. Name one, such as lenet or resnet50.")
        inventory.share(setup.sources)
        return check_parity(inventory, setup, plan, setup.cases, say), reasons
