"""Fits a plan to the machine at hand, or checks that this machine may continue a run."""

from collections.abc import Iterable, Mapping

from trainmark.errors import UserError
from trainmark.launch.workshop import Workshop
from trainmark.plan import cases, selection
from trainmark.plan.placement import make_node
from trainmark.plan.plan import Plan, timing
from trainmark.plan.suite import Suite
from trainmark.plan.values import DataPath
from trainmark.store.records import Setup
from trainmark.system import differences
from trainmark.system.device import choose_device, default_size
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Source


def _model(platform: Platform, device: str) -> str:
    return " + ".join(sorted({one.model for one in platform.software.backends[device].devices}))


def _prepare(workshop: Workshop, wanted: Iterable[DataPath]) -> dict[str, Source]:
    paths: dict[str, str] = {}
    for data in wanted:
        if data.name == cases.GENERATED or paths.setdefault(data.name, data.path) != data.path:
            raise UserError(
                f"The name '{data.name}' stands for other data too. Give {data.path} by its full path."
            )
    return {name: workshop.prepare(path) for name, path in paths.items()}


def make_setup(plan: Plan, suite: Suite, workshop: Workshop, platform: Platform) -> Setup:
    device = choose_device(plan.device, platform)
    size = plan.size or default_size(device)
    entries = selection.select(plan, suite)
    selected = selection.define(entries, suite, platform.software.classifiers, workshop.describe)
    sources = _prepare(workshop, [*plan.data, *(entry.data for entry in entries.values() if entry.data)])
    found = cases.expand(
        selected, plan, size, device, [make_node(platform.host.name, platform, device)], sources
    )
    used = {case.axes.data for case in found}
    return Setup(
        size=size,
        device=device,
        device_model=_model(platform, device),
        timing=timing(plan, size),
        platform=platform,
        sources={name: source for name, source in sources.items() if name in used},
        cases=found,
        scorings=cases.scorings(plan, found),
    )


def _hardware(platform: Platform, device: str) -> dict[str, str | None]:
    return {
        "the device": _model(platform, device),
        f"the number of {'cores' if device == 'cpu' else 'devices'}": str(
            make_node("", platform, device).slots
        ),
    }


def check_resumable(setup: Setup, workshop: Workshop, platform: Platform) -> Mapping[str, Source]:
    """Rounds of one run must measure one thing. Returns the data, prepared for this machine."""
    choose_device(setup.device, platform)
    before, after = (
        {**_hardware(one, setup.device), **differences.versions(one.software)}
        for one in (setup.platform, platform)
    )
    changes = [str(difference) for difference in differences.between(before, after)]
    files = {
        case.definition.definition: case.definition.digest for case in setup.cases if case.definition.digest
    }
    changes += [
        f"{path} has changed" for path, digest in files.items() if selection.file_digest(path) != digest
    ]
    sources = {name: workshop.prepare(source.path) for name, source in setup.sources.items()}
    changes += [
        f"{name} has changed" for name, one in sources.items() if one.digest != setup.sources[name].digest
    ]
    if changes:
        raise UserError(
            f"This run cannot be resumed here: {'; '.join(changes)}. "
            "Resume it with the hardware, stack and files that it began with, or start a new run."
        )
    return sources
