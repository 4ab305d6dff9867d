"""Has the driver's own stack trace the workloads that another framework is to run."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

from trainmark.errors import UserError
from trainmark.launch.agents.inventory import Inventory
from trainmark.launch.agents.worker_group import Failure
from trainmark.launch.trials.specs import keeps_weights, plan_spec
from trainmark.plan.cases import Case
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.plan import Plan
from trainmark.store.records import Setup
from trainmark.worker.protocol import Nothing, Spec

# By case and round: the folder of its network, or why it has none.
Networks = dict[tuple[str, int], Path | Failure]


def tracing_spec(case: Case, round_number: int, setup: Setup, plan: Plan, inventory: Inventory) -> Spec:
    """Return a spec with only the fields that decide the traced model.

    Cases that share a model therefore have equal specs.
    """
    spec = plan_spec(
        case, round_number, setup, plan, inventory.sources[inventory.first].get(case.source or "")
    )
    kept = ("data", "seed", "resident", "definition_digest", "epochs", "target_accuracy", "params")
    fields = {name: getattr(spec, name) for name in kept}
    return Spec(spec.workload, spec.definition, spec.size, spec.batch, "fp32", "cpu", **fields)


def untraced(networks: Networks) -> set[str]:
    """Return the ids of the cases whose model could not be traced."""
    return {name for (name, _), network in networks.items() if isinstance(network, Failure)}


def refuse(case: Case, failure: Failure) -> UserError:
    """Return the error for a workload that cannot be translated to its case's framework."""
    return UserError(
        f"{case.workload} cannot run in {case.axes.framework}: {failure.reason.rstrip('.')}. "
        "Run it with --framework torch."
    )


def trace_networks(
    inventory: Inventory,
    setup: Setup,
    plan: Plan,
    trials: Iterable[tuple[Case, int]],
    say: Callable[[str], None],
) -> Networks:
    """Trace the models of the trials that run in another framework or keep their weights.

    If a workload that the user named cannot be translated, this raises UserError. A workload of a whole suite
    may be `unsupported` instead.
    """
    trials_by_spec: dict[Spec, list[tuple[Case, int]]] = {}
    for case, number in trials:
        is_translated = case.axes.framework not in (TORCH, "")
        can_trace = not (case.unsupported or case.architecture)  # tracing builds a whole model on one host
        if can_trace and (is_translated or keeps_weights(case, number, plan)):
            trials_by_spec.setdefault(tracing_spec(case, number, setup, plan, inventory), []).append(
                (case, number)
            )
    if trials_by_spec:
        say("Tracing the networks")
    pool, networks = inventory.pool, Networks()
    for count, (spec, spec_trials) in enumerate(trials_by_spec.items()):
        folder = pool.scratch / f"network-{count}"
        arguments = {
            "spec": dataclasses.asdict(dataclasses.replace(spec, network=str(folder))),
            "processes": max(case.processes for case, _ in spec_trials),
        }
        answer = pool.ask_one(Nothing, "trace", pool.driver_place, arguments, setup.timing.timeout_seconds)
        translated = [case for case, _ in spec_trials if case.axes.framework != TORCH]
        if isinstance(answer, Failure) and translated and plan.workloads:
            raise refuse(translated[0], answer)
        outcome = answer if isinstance(answer, Failure) else folder
        networks.update({(case.id, number): outcome for case, number in spec_trials})
    return networks
