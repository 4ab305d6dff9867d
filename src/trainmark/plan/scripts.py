"""Makes workloads of unchanged training scripts, and refuses options that would give a misleading rate."""

import itertools
import os
import shlex
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from trainmark.errors import OptionError, UserError
from trainmark.plan.cases import Case
from trainmark.plan.catalog import Definition
from trainmark.plan.files.suite import Entry
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.script_options import ScriptLine, multiply, product_of
from trainmark.plan.options.types import LARGEST
from trainmark.worker.protocol import SIZES, Command

_REFUSED_OPTIONS = ("soak", "profile", "keep_weights", "epochs", "target_accuracy")


def _entry(line: ScriptLine, items: str | None, plan: Plan) -> Entry:
    words = list(line.words)
    entry = Entry.model_construct(script=words, command=words, folder=line.folder, items_per_step=items)
    if not os.path.isfile(entry.script_path):
        raise OptionError(
            "script", f"--script {words[0]} does not exist (looked for {entry.script_path}). Check the path."
        )
    if entry.takes("batch") and not (plan.batch or plan.global_batch):
        raise OptionError("script", f"--script {words[0]} has {{batch}}, so it needs a batch. Give --batch.")
    first_batch = next((batch for batch in plan.batch if str(batch) != LARGEST), plan.global_batch or 1)
    batch = dict.fromkeys(SIZES, first_batch) if entry.takes("batch") else {}
    return entry.model_copy(update={"weight": 0, "batch": batch})


def entries_of(plan: Plan, taken: Container[str]) -> dict[str, Entry]:
    """Return an entry for each --script, named after its file. No name is among those that are `taken`."""
    counts = plan.items_per_step
    if counts and not plan.script:
        raise OptionError(
            "items_per_step", "--items-per-step is for --script. In a suite, give the entry `items_per_step`."
        )
    if len(counts) not in (0, 1, len(plan.script)):
        raise OptionError("items_per_step", "Give --items-per-step once, or once for each --script.")
    entries: dict[str, Entry] = {}
    for number, line in enumerate(plan.script):
        path = Path(line.words[0])
        names = itertools.chain([path.stem], (f"{path.stem}_{copy}" for copy in itertools.count(2)))
        name = next(name for name in names if not (name.lower() in taken or name in taken or name in entries))
        entries[name] = _entry(line, counts[number % len(counts)] if counts else None, plan)
    return entries


def _problems(name: str, entry: Entry, plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the option to change and a message for each thing that a script cannot do as it was asked."""
    items, batches = entry.items_per_step, plan.batch if entry.takes("batch") else []
    for option in (option for option in _REFUSED_OPTIONS if getattr(plan, option)):
        fix = "Give --seconds for a long window." if option == "soak" else "Leave it out."
        yield (
            option,
            f"--{option.replace('_', '-')} needs trainmark's own loop, and {name} is a script. {fix}",
        )
    if LARGEST in map(str, batches):
        yield "batch", f"{name} is a script, whose largest batch cannot be searched for. Give numbers."
    if not items and (len(batches) > 1 or (len(plan.ranks) > 1 and not plan.global_batch)):
        axis = "batch" if len(batches) > 1 else "ranks"
        yield (
            axis,
            f"With several values of --{axis}, the steps of {name} differ in size, so steps a second would "
            "compare nothing. Say what a step holds on one rank, as in --items-per-step "
            + ('"{batch}".' if entry.takes("batch") else "64."),
        )
    divides = entry.takes("batch") and plan.global_batch and len(plan.ranks) > 1
    if items and "{batch}" not in items and (len(batches) > 1 or divides):
        yield (
            "items_per_step",
            f"The batch of {name} varies, so {items} cannot be the items of every case's step. "
            'Write it with {batch}, as in --items-per-step "{batch}*4".',
        )
    if items and "{batch}" in items and not entry.takes("batch"):
        yield (
            "items_per_step",
            f"The items of a step are {items}, but the arguments of {name} have no {{batch}}. "
            "Put it where the script takes its batch, or give a number.",
        )


def require_sound(entries: Mapping[str, Entry], plan: Plan) -> None:
    """Raise UserError if a script is missing, or if the plan asks of it what it cannot give."""
    for name, entry in entries.items():
        if entry.script and not os.path.isfile(entry.script_path):
            raise UserError(f"The script of {name}, {entry.script_path}, does not exist. Check the path.")
        for option, message in _problems(name, entry, plan) if entry.script else ():
            raise OptionError(option, message)


def items_per_step(case: Case) -> int:
    """Return the items that one rank of a script's case takes in a step. It is 1 if steps are counted."""
    program = case.definition.program
    if not (program and program.items_per_step):
        return 1
    product = type(program).model_construct(command=[product_of(program.items_per_step)])
    [filled] = product.words({**vars(case.axes), "hosts": "?", "device": "?", "seed": "?"})
    if not (items := multiply(filled)):
        raise OptionError(
            "items_per_step",
            f"The items of a step of {case.id} are {filled}, which is not a whole number above 0. "
            "Its factors may be numbers, {batch}, {ranks} and the names of --param.",
        )
    return items


def with_script_fields(command: Command, case: Case, plan: Plan) -> Command:
    """Return a case's command with what the worker must know if it is a script."""
    if not case.definition.is_script:
        return command
    return replace(command, is_script=True, items_per_step=items_per_step(case), as_torchrun=bool(plan.ranks))


def settled(case: Case) -> Case:
    """Return a case as it is to run. A script's ranks take each step together, so they share its count."""
    if not (case.definition.is_script and (program := case.definition.program)):
        return case
    items_per_step(case)
    if program.items_per_step:
        return case
    return replace(case, definition=case.definition.model_copy(update={"items_per_unit": case.axes.ranks}))


def is_given(definition: Definition, plan: Plan) -> bool:
    """Return whether a workload is a script that --script names, and not one of a suite."""
    program = definition.program
    return bool(program and any([*line.words] == program.script for line in plan.script))


def repeat_options(case: Case, plan: Plan) -> tuple[str, list[str]] | None:
    """Return the folder and the options that name the case's script, if it was given with --script."""
    program = case.definition.program
    if not (program and is_given(case.definition, plan)):
        return None
    items = [f"--items-per-step={program.items_per_step}"] if program.items_per_step else []
    return str(program.folder), [f"--script={shlex.join(program.script)}", *items]
