"""The order of trials, and how long they should take."""

import random
from collections.abc import Sequence

from trainmark.plan.cases import Case
from trainmark.plan.options.plan import Timing

# Building and verifying a model, roughly.
_OVERHEAD_SECONDS = {"full": 6.0, "small": 1.0, "tiny": 0.5}


def blocks(cases: Sequence[Case]) -> list[list[Case]]:
    """Group the cases by workload."""
    grouped: dict[str, list[Case]] = {}
    for case in cases:
        grouped.setdefault(case.workload, []).append(case)
    return list(grouped.values())


def across_hosts(cases: Sequence[Case]) -> list[list[Case]]:
    """Group the cases that differ only in their host, and so run at once.

    Without --each-host, each group has one case.
    """
    grouped: dict[tuple[object, ...], list[Case]] = {}
    for case in cases:
        grouped.setdefault((case.workload, *case.varied.items()), []).append(case)
    return list(grouped.values())


def shuffled(cases: Sequence[Case], seed: int, round_number: int) -> list[list[Case]]:
    """Return one round's cases in a seeded random order, in groups that run at once.

    Cases that are compared stay next to each other in time, but in no fixed order.
    """
    generator = random.Random(f"{seed} {round_number}")
    compared: dict[str, list[Case]] = {}
    for case in cases:
        compared.setdefault(case.baseline_file or case.workload, []).append(case)
    order = [across_hosts(block) for block in compared.values()]
    generator.shuffle(order)
    for block in order:
        generator.shuffle(block)
    return [together for block in order for together in block]


def expected_seconds(timing: Timing, size: str) -> float:
    """Estimate the length of a trial that has not run yet. With --steps, the default window is assumed."""
    return _OVERHEAD_SECONDS[size] + timing.warmup_seconds + timing.window_seconds
