"""What each field of the form stands for when it is left empty."""

import os

from trainmark.plan.axes import AXES, LAYOUT_AXES
from trainmark.plan.options.plan import Plan, timing
from trainmark.system.device import default_size

_OWN, _CHOSEN = "each workload's own", "chosen to fit"
_UNSET = {
    "batch": _OWN,
    "precision": _OWN,
    "ranks": _OWN,
    "sequence": "each model's own",
    **dict.fromkeys(LAYOUT_AXES, _CHOSEN),
}


def _size(size: str | None, device: str | None) -> str | None:
    return size or (default_size(device) if device else None)


def _window(plan: Plan, size: str | None) -> str:
    if plan.tests_accuracy:
        return "as long as the epochs"
    if plan.steps:
        return f"{plan.steps:,} steps"
    seconds = {timing(plan, known).window_seconds for known in ([size] if size else ["small", "full"])}
    return " or ".join(f"{value:g}" for value in sorted(seconds))


def describe_defaults(empty: Plan, chosen: Plan, automatic_device: str | None) -> dict[str, str]:
    """Return the default of each field in words.

    `empty` is the plan of an empty form. `chosen` adds the suite, size and device, on which others depend.
    """
    empty_device, device = (
        automatic_device if plan.device == "auto" else plan.device for plan in (empty, chosen)
    )
    axes = {
        name: ", ".join(map(str, chosen.values_of(name))) or _UNSET.get(name) or str(axis.default or _OWN)
        for name, axis in AXES.items()
    }
    return {
        **axes,
        "suite": os.path.basename(empty.suite),
        "workloads": ", ".join(map(os.path.basename, empty.workloads)) or "the whole suite",
        "device": empty_device or "automatic",
        "size": _size(empty.size, device) or "by the device",
        "rounds": str(chosen.round_count),
        "seconds": _window(chosen, _size(chosen.size, device)),
        "layers": str(chosen.layers or "all"),
    }
