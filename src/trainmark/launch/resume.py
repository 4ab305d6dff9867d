"""Checks that these hosts, stacks and files may continue a run. Its rounds must all measure one thing."""

import os
from collections.abc import Collection, Iterator, Mapping

from trainmark.analysis import local_modules, packages
from trainmark.errors import UserError
from trainmark.launch.agents.inventory import Inventory
from trainmark.launch.planning import check_requirements
from trainmark.plan import placement, selection
from trainmark.store.layout import SURVEYS
from trainmark.store.records import Run, Setup
from trainmark.system import differences
from trainmark.system.device import device_model
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Source

_MAX_HOSTS_NAMED = 5


def _facts(platform: Platform, device: str, imported: Collection[str]) -> dict[str, str | None]:
    counted = "cores" if device == "cpu" else "devices"
    return {
        "the device": device_model(platform, device),
        f"the number of {counted}": str(placement.capacity(platform, device)),
        **differences.versions(platform.software),
        **differences.packages(platform.software, imported),
    }


def _platform_changes(run: Run, setup: Setup, inventory: Inventory) -> Iterator[str]:
    """Yield how each host's devices and software differ from what the run has recorded.

    With --each-host, a host that keeps no earlier round may have been repaired, so it may differ.
    """
    each_host, seen = run.manifest.plan.each_host, run.platforms
    outlines = run.outlines
    measured = {case.axes.host for case in setup.cases if outlines[case.id]}
    lost = (*run.damaged_records, *run.missing_records)
    may_be_new = each_host and not any(name.startswith(SURVEYS) for name in lost)
    imported = {stack: packages.imported(run, stack) for stack in {stack for stack, _ in inventory.usable}}
    for (stack, host), platform in inventory.usable.items():
        earlier = seen.get(stack, {}).get(host) or (None if may_be_new else setup.stacks.get(stack))
        starts_again = each_host and host not in measured
        if starts_again or not earlier or setup.device not in earlier.software.backends:
            continue
        before, now = (_facts(side, setup.device, imported[stack]) for side in (earlier, platform))
        if changes := differences.between(before, now):
            yield f"{inventory.pool.agents[stack, host].label}: {', '.join(map(str, changes))}"


def _missing_resources(run: Run, setup: Setup, inventory: Inventory) -> Iterator[str]:
    """Yield a reason for each stack that worked at first and is now missing, and for too few hosts."""
    home, usable = inventory.pool.cluster.home, {stack for stack, _ in inventory.usable}
    ran = {home(case.axes) for case in setup.cases if any(trial.members for trial in run.trials[case.id])}
    reasons = {stack: why for (stack, _), why in reversed(inventory.unusable.items())}
    yield from (why for stack, why in reasons.items() if stack in {*ran, *setup.stacks} - usable)
    for case in setup.cases:
        nodes = inventory.nodes(home(case.axes), setup.device, run.manifest.plan.ranks_per_node)
        if case.processes <= case.widest and (why := placement.why_not(case.processes, nodes, setup.device)):
            yield f"{case.id} does not fit: {why}"
            return


def _changed_files(setup: Setup) -> Iterator[str]:
    definitions = {case.workload: case.definition for case in setup.cases if case.definition.digest}
    for name, definition in definitions.items():
        if definition.program and selection.program_digest(definition.program) != definition.digest:
            yield f"a script of {name} has changed"
    files = {
        definition.definition: definition.digest
        for definition in definitions.values()
        if not definition.program
    }
    files.update(
        {case.strategy.definition: case.strategy_digest for case in setup.cases if case.strategy_digest}
    )
    yield from (
        f"{path} has changed" for path, digest in files.items() if selection.file_digest(path) != digest
    )


def _changed_modules(run: Run) -> Iterator[str]:
    """Yield the local modules that are not as the first trials imported them.

    One outside its workload's folder may be visible only in the stack. The report would then show a change.
    """
    for (file, _), modules in local_modules.first_versions(run).items():
        for module in modules:
            path = os.path.normpath(os.path.join(os.path.dirname(file), module.path))
            if os.path.isfile(path):
                yield from [f"{path} has changed"] if selection.file_digest(path) != module.digest else []
            elif not module.path.startswith(os.pardir):
                yield f"{path} is missing"


def check_resumable(run: Run, setup: Setup, inventory: Inventory) -> Mapping[str, Source]:
    """Raise UserError unless the run can resume here. Return its data, prepared for these hosts."""
    if all(case.definition.program and not case.definition.is_script for case in setup.cases):
        inventory.do_without_frameworks()
    inventory.settle_device(setup.device)
    changes = list(_platform_changes(run, setup, inventory))[:_MAX_HOSTS_NAMED]
    if not run.manifest.plan.each_host:
        inventory.check_shared()
        changes += _missing_resources(run, setup, inventory)
    check_requirements(run.manifest.plan, inventory, setup.device)
    changes += dict.fromkeys([*_changed_files(setup), *_changed_modules(run)])
    sources = {name: inventory.prepare(source.path) for name, source in setup.sources.items()}
    changes += [
        f"{name} has changed"
        for name, prepared in sources.items()
        if prepared.digest != setup.sources[name].digest
    ]
    if changes:
        raise UserError(
            f"This run cannot be resumed here: {'; '.join(changes)}. "
            "Resume it with the hardware, stack and files that it began with, or start a new run."
        )
    return sources
