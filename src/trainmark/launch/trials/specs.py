"""Builds the spec that tells a trial's processes what to run."""

import collections
import dataclasses
from collections.abc import Sequence

from trainmark.plan.axes import TABLE
from trainmark.plan.cases import Case
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.types import SYNTHETIC
from trainmark.plan.params import placeholder_values
from trainmark.store.records import Setup
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Command, RankPlacement, Source, Spec


def make_spec(case: Case, setup: Setup, seed: int, data: Source | None) -> Spec:
    """Describe one trial of a case to the worker."""
    axes, timing = case.axes, setup.timing
    return Spec(
        **{axis.name: axis.to_spec(getattr(axes, axis.name)) for axis in TABLE if axis.to_spec},
        workload=case.definition.model or case.workload,
        definition=case.definition.definition,
        definition_digest=case.definition.digest,
        device=setup.device,
        strategy=case.strategy.definition,
        strategy_digest=case.strategy_digest,
        strategy_megabytes=case.strategy.megabytes,
        link_bits_per_second=case.link_bits_per_second,
        micro_batch=(case.fit and case.fit.micro_batch) or axes.micro_batch,
        recompute_every=case.fit.recompute_every if case.fit else None,
        architecture=case.architecture,
        host_devices=case.share_of_host if case.definition.spans_devices else 1,
        resizes_with_pillow="framework" in case.varied,
        iterations=timing.iterations,
        seed=seed,
        data=data,
        resident=axes.data == SYNTHETIC,
        window_seconds=timing.window_seconds,
        steps=timing.steps,
        warmup_steps=timing.warmup_steps,
        warmup_seconds=timing.warmup_seconds,
        timeout_seconds=timing.timeout_seconds,
    )


def plan_spec(case: Case, round_number: int, setup: Setup, plan: Plan, data: Source | None) -> Spec:
    """Return a trial's spec with the plan's accuracy and soak options.

    When training to an accuracy, each round has a different seed.
    """
    seed = plan.seed + (round_number - 1 if plan.tests_accuracy else 0)
    spec = make_spec(case, setup, seed, data)
    return dataclasses.replace(
        spec,
        epochs=plan.epochs,
        target_accuracy=plan.target_accuracy,
        soaks=bool(plan.soak),
    )


def make_command(
    case: Case, plan: Plan, placements: Sequence[RankPlacement], device: str, platform: Platform | None
) -> Command | None:
    """Return a case's external command with its placeholders filled in, or None if it has none."""
    if not (program := case.definition.program):
        return None
    slots = collections.Counter(placement.host for placement in placements[: case.axes.ranks])
    hosts = ",".join(f"{host}:{count}" for host, count in slots.items())
    words = program.words(placeholder_values(case.axes, device, plan.seed, hosts))
    backend = platform.software.backends.get(device) if platform else None
    devices = (
        [(accelerator.id, accelerator.pci_address) for accelerator in backend.devices] if backend else []
    )
    return Command(words, str(program.folder), program.starts_ranks, devices)


def keeps_weights(case: Case, round_number: int, plan: Plan) -> bool:
    """Return whether this trial saves its model for --keep-weights."""
    return plan.keep_weights and round_number == 1 and case.definition.trains
