"""Resolves a plan for the available hosts: its device, size, data and cases."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from trainmark.errors import OptionError, UserError
from trainmark.launch.agents.inventory import Inventory
from trainmark.plan import catalog, command_axes, expansion, selection
from trainmark.plan.cases import Case
from trainmark.plan.files.suite import Suite
from trainmark.plan.llm.checks import require_one_that_fits, require_options_used
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.plan import Plan, timing
from trainmark.plan.options.types import SYNTHETIC, DataPath
from trainmark.plan.scorings import scorings
from trainmark.store.records import Setup
from trainmark.system.cores import core_warnings
from trainmark.system.device import default_size, device_model
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Source, is_file_name


def _data_paths(plan: Plan, suite: Suite) -> list[DataPath]:
    named = [*plan.data, *(entry.data for entry in selection.select(plan, suite).values())]
    return [data for data in named if data and data.path]


def _strategy_files(plan: Plan) -> list[str]:
    return list(
        dict.fromkeys(strategy.definition for strategy in plan.strategy if is_file_name(strategy.definition))
    )


def check_requirements(plan: Plan, inventory: Inventory, device: str) -> None:
    """Raise UserError if the plan needs link shaping, a GPU or a framework that the hosts lack."""
    if plan.shapes_links:
        inventory.try_shaping()
    if "off" in plan.cudnn and device != "cuda":
        raise OptionError(
            "cudnn", f"--cudnn off is for GPUs, and this run's device is {device}. Leave it out."
        )
    for name in plan.framework:
        if why := inventory.why_nowhere(name, device):
            raise OptionError("framework", f"--framework {name}: {why}.")


def warn_of_few_cores(plan: Plan, setup: Setup, inventory: Inventory, say: Callable[[str], None]) -> None:
    """Warn of each stack whose hosts have too few CPU cores for its cases."""
    warnings = []
    for stack in dict.fromkeys(stack for stack, _ in inventory.usable):
        cases = [case for case in setup.cases if inventory.pool.cluster.home(case.axes) == stack]
        warnings += core_warnings(
            cases, inventory.nodes(stack, setup.device, plan.ranks_per_node), setup.device
        )
    for warning in dict.fromkeys(warnings):
        say(warning)


def _check_accuracy(cases: Sequence[Case]) -> None:
    for case in cases:
        definition = case.definition
        if not (definition.classifies or (definition.digest and definition.reads == "images")):
            raise UserError(
                f"{case.workload} is not an image classifier, so it has no accuracy. Name one, such as lenet."
            )
        if not case.source or case.axes.data == SYNTHETIC:
            raise UserError(
                f"An accuracy needs labelled images for {case.workload} to learn. Give --data PATH."
            )


def input_folders(plan: Plan, suite: Suite) -> list[Path]:
    """Return the folders that a container must mount, besides the run folder and the cache."""
    files = [
        entry.workload
        for entry in selection.select(plan, suite).values()
        if is_file_name(entry.workload or "")
    ]
    files += [
        *_strategy_files(plan),
        *filter(None, (entry.script_path for entry in selection.select(plan, suite).values())),
        *filter(None, (entry.folder for entry in selection.select(plan, suite).values())),
    ]
    paths = [Path(str(name)) for name in (*files, *(data.path for data in _data_paths(plan, suite)))]
    scratch = [Path(plan.scratch)] if plan.scratch else []  # which only the hosts may have
    return [*(path if path.is_dir() else path.parent for path in paths), *scratch]


def _prepare(inventory: Inventory, wanted: Iterable[DataPath]) -> dict[str, Source]:
    paths: dict[str, str] = {}
    for data in wanted:
        if paths.setdefault(data.name, data.path) != data.path:
            raise UserError(
                f"The name '{data.name}' stands for other data too. Give {data.path} by its full path."
            )
    return {name: inventory.prepare(path) for name, path in paths.items()}


def make_setup(plan: Plan, suite: Suite, inventory: Inventory) -> Setup:
    """Resolve a plan for these hosts: choose the device and size, prepare the data, and list the cases."""
    if all(entry.command and not entry.script for entry in selection.select(plan, suite).values()):
        inventory.do_without_frameworks()
    device = inventory.settle_device(plan.device)
    if not plan.each_host:
        inventory.check_shared()
    size = plan.size or default_size(device)
    stacks: dict[str, Platform] = {}
    for (stack, _), platform in inventory.usable.items():
        stacks.setdefault(stack, platform)
    classifiers = sorted({name for platform in stacks.values() for name in platform.software.classifiers})
    if set(plan.framework) - {TORCH}:  # the driver's own stack will build them
        classifiers = classifiers or catalog.known_classifiers()
    selected = selection.define(
        selection.select(plan, suite), suite, classifiers, inventory.describe, plan.suite
    )
    command_axes.require_comparable(selected, plan)
    require_options_used(selected, plan, has_loaded_files=True)
    for path in _strategy_files(plan):
        inventory.try_strategy(path)
    check_requirements(plan, inventory, device)
    sources = _prepare(inventory, _data_paths(plan, suite))
    cases = expansion.expand(
        selected,
        plan,
        size,
        device,
        inventory.nodes(inventory.first[0], device, plan.ranks_per_node),
        sources,
    )
    if (plan.cold and not any(case.axes.cold for case in cases)) or (
        len(plan.loader) > 1 and not any("loader" in case.varied for case in cases)
    ):
        key = "cold" if plan.cold else "loader"
        raise OptionError(
            key,
            f"--{key} is for images that are read from files, "
            "and none of these cases reads any. Give --data.",
        )
    if plan.tests_accuracy:
        _check_accuracy(cases)
    require_one_that_fits(cases)
    used = {case.source for case in cases}
    return Setup(
        size=size,
        device=device,
        device_model=device_model(inventory.usable[inventory.first], device),
        timing=timing(plan, size, cases),
        stacks=stacks,
        sources={name: source for name, source in sources.items() if name in used},
        cases=cases,
        scorings=scorings(plan, cases),
    )
