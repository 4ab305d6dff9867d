"""Which workloads a plan runs, and what defines each."""

import hashlib
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmark.errors import OptionError, UserError, suggest
from trainmark.plan import catalog, digests, scripts
from trainmark.plan.cases import TWIN
from trainmark.plan.catalog import Definition
from trainmark.plan.files import toml_source
from trainmark.plan.files.external_command import ExternalCommand
from trainmark.plan.files.suite import Entry, Suite
from trainmark.plan.llm.hf_config import model_name, read_architecture
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.types import is_config_name
from trainmark.worker.protocol import SIZES, Description, is_file_name


@dataclass(frozen=True)
class Selected:
    """A workload that the plan runs, with its suite entry and its definition."""

    name: str
    entry: Entry
    definition: Definition


def select(plan: Plan, suite: Suite) -> dict[str, Entry]:
    """Return the suite entries to run, by name. A workload from outside the suite has no weight."""
    entries = {} if plan.names_workloads else dict(suite.workloads)
    for given in plan.workloads:
        if is_file_name(given):
            name, entry = Path(given).stem, Entry(workload=given, weight=0)
            if name.lower() in suite.workloads or name in entries:
                name = Path(given).name  # it must not pass for the suite's workload of that name
            if name in entries:
                raise OptionError("workloads", f"Two workload files are called {name}. Rename one.")
        elif is_config_name(given):
            name, entry = model_name(given), Entry(workload=given, weight=0)
            if name.lower() in (*suite.workloads, *catalog.built_in()):
                name += ".json"
            if name in entries:
                raise OptionError("workloads", f"Two configs are called {name}. Rename a file or its folder.")
        else:
            name, entry = given, suite.workloads.get(given, Entry(weight=0))
        entries[name] = entry
    entries |= scripts.entries_of(plan, {*suite.workloads, *catalog.built_in(), *entries})
    known = {name.lower(): name for name in (*suite.workloads, *entries)}
    for name in plan.skip:
        if name not in known:
            raise OptionError("skip", f"--skip: '{name}' is not among the workloads.{suggest(name, known)}")
        entries.pop(known[name], None)
    if not entries:
        raise OptionError("skip", "--skip leaves no workload to run. Skip fewer.")
    scripts.require_sound(entries, plan)
    plan.check_size(len(entries) * (len(plan.hosts) if plan.each_host and plan.hosts else 1))
    for name, entry in entries.items():
        if entry.workload and is_file_name(entry.workload):
            try:
                file_digest(entry.workload)
            except UserError as error:
                raise UserError(f"{_place(plan.suite, suite, name)}{error}") from error
    return entries


def _place(file: str, suite: Suite, name: str) -> str:
    """Return the location of an entry in a user's suite file, as a prefix for a message."""
    is_in_user_suite = os.path.isabs(file) and name in suite.workloads
    return f"{toml_source.place(Path(file), ('workloads', name))}: " if is_in_user_suite else ""


def file_digest(path: str) -> str:
    """Return the SHA-256 of a file, or raise UserError if it cannot be read."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is a folder or a pipe. Give a file.")
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError as error:
        raise UserError(f"The file {path} cannot be read: {error.strerror}. Check the path.") from error


def program_digest(program: ExternalCommand) -> str:
    """Return a digest of an external command's settings and of the scripts that it names."""
    return digests.digest([digests.stated(program, "folder"), *map(file_digest, program.scripts())])


def _command(entry: Entry) -> Definition:
    """Return the definition of an external command. Its batch comes from its entry, if that has one."""
    return Definition(
        definition=entry.script_path or catalog.COMMAND,
        summary=shlex.join(entry.command),
        unit=entry.counts,
        batch=dict.fromkeys(SIZES, 0),
        precision="fp32" if entry.takes("precision") else "",
        trains=False,
        digest=program_digest(entry.program),
        program=entry.program,
        is_inference=entry.is_inference,
    )


def _of_file(path: str, description: Description) -> Definition:
    return Definition(
        definition=path, digest=file_digest(path), is_inference=not description.trains, **vars(description)
    )


def define(
    entries: dict[str, Entry],
    suite: Suite,
    classifiers: Sequence[str],
    describe: Callable[[str], Description],
    suite_file: str = "",
) -> list[Selected]:
    """Find the definition of each entry. `describe` loads a user's workload file.

    A caller that is going to run the suite gives `suite_file`. The entries' data must then exist.
    """
    selected = []
    for name, entry in entries.items():
        target, data = entry.workload or name, entry.data and entry.data.path
        if suite_file and data and not os.path.exists(data):
            raise UserError(
                f"{_place(suite_file, suite, name)}The data {data} does not exist. Check the path."
            )
        if entry.command:
            definition = _command(entry)
        elif is_file_name(target):
            definition = _of_file(target, describe(target))
        elif is_config_name(target):
            definition = catalog.from_config(target, read_architecture(target))
        elif target in catalog.built_in():
            definition = catalog.built_in()[target]
        elif target in classifiers:
            definition = catalog.classifier(target)
        else:
            known = {*catalog.built_in(), *suite.workloads, *classifiers} - {target}
            missing = (
                "" if classifiers else " torchvision's classifiers need torchvision, which does not import."
            )
            message = (
                f"There is no workload '{target}'.{suggest(target, sorted(known))}{missing} "
                "`trainmark list` shows them; your own is the path of a .py file, "
                "or of a Hugging Face config.json."
            )
            place = _place(suite_file, suite, name)
            raise UserError(place + message) if place else OptionError("workloads", message)
        selected.append(Selected(name, entry, definition))
    return selected


def twin_of(workload: Selected) -> Selected:
    """Return a workload's second copy for `selftest`, which has no weight."""
    return Selected(
        workload.name + TWIN, workload.entry.model_copy(update={"weight": 0}), workload.definition
    )
