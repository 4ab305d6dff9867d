"""Describes all that other programs can rely on. Run it to add what is new to interface.txt."""

import dataclasses
import importlib
import inspect
import typing
from pathlib import Path

import typer.main

import trainmark
from trainmark import api
from trainmark.cli import output
from trainmark.cli.app import app
from trainmark.plan.files.references import ReferenceFile
from trainmark.plan.files.site import Site
from trainmark.plan.files.suite import Suite
from trainmark.plan.files.validation import TomlTable
from trainmark.plan.options.plan import Plan
from trainmark.web.app import make_app

FROZEN = Path(__file__).with_name("interface.txt")
PRINTED = {
    "report": "report.REPORT",
    "compare": "views.comparison.COMPARISON",
    "compare--plan": "views.bids.TENDER",
    "check": "views.checks.VERDICT",
    "history": "views.history.HISTORY",
    "status": "views.jobs.JOBS",
    "submit--dry-run": "views.jobs.PLANNED_JOBS",
    "list": "views.listing.LISTING",
    "run--dry-run": "views.preview.PREVIEW",
    "doctor": "views.doctor.EXAMINATION",
    "inspect": "views.inspection.INSPECTION",
    "data": "views.data_contents.CONTENTS",
    "selftest": "views.selftest.SELF_TEST",
    "parity": "sections.parity.PARITY",
}


def command_line(command, place):
    """An option is written with ! if it is needed, = if it takes a value, and ... if it can be repeated."""
    words, arguments = set(), 0
    for member in command.params:
        is_option = member.param_type_name == "option"
        arguments += not is_option
        marks = "!" * member.required + "=" * (is_option and not member.is_flag)
        marks += "..." * (member.multiple or member.nargs == -1)
        words |= {
            name + marks
            for name in ([*member.opts, *member.secondary_opts] if is_option else [f"${arguments}"])
        }
    yield place, words
    for name, below in getattr(command, "commands", {}).items():
        yield from command_line(below, f"{place} {name}")


def fields(kind, place):
    is_class = inspect.isclass(kind) and not typing.get_args(kind)
    if is_class and dataclasses.is_dataclass(kind) and place.startswith("json"):
        hints = typing.get_type_hints(kind)
        members = {field.name: hints[field.name] for field in dataclasses.fields(kind) if not field.metadata}
    elif is_class and issubclass(kind, TomlTable):
        members = {name: member.annotation for name, member in kind.model_fields.items()}
    else:
        for inner in typing.get_args(kind):
            yield from fields(inner, place)
        return
    yield place, set(members)
    for name, inner in members.items():
        yield from fields(inner, f"{place}.{name}")


def parameters(function):
    """With each one's position, unless it is given only by name, and its default."""
    return {
        ("" if member.kind == member.KEYWORD_ONLY else f"{position}.")
        + member.name
        + ("" if member.default is member.empty else f"={member.default!r}".replace(" ", ""))
        for position, member in enumerate(inspect.signature(function).parameters.values())
    }


def python():
    yield "python trainmark", set(trainmark.__all__)
    for name in ("run", "load", "compare", "check"):
        yield f"python trainmark.{name}()", parameters(getattr(trainmark, name))
    yield "python", set(api.__all__)
    for name in api.__all__:
        thing = getattr(api, name)
        if inspect.isfunction(thing) or name in ("SGD", "Adam", "AdamW", "Part"):
            yield f"python {name}()", parameters(thing)
        if name in ("Workload", "Strategy", "Trainer"):
            members = {key: member for key, member in vars(thing).items() if not key.startswith("_")}
            yield f"python {name}", set(members)
            for key, member in members.items():
                if inspect.isfunction(member):
                    yield f"python {name}.{key}()", parameters(member)


def current():
    found = [*command_line(typer.main.get_command(app), "trainmark"), *python()]
    found.append(("exit", {f"{name}={getattr(output, name)}" for name in ("NOT_OK", "BAD_INPUT", "STOPPED")}))
    routes = make_app(Path(), "token", object()).routes
    found.append(("routes", {f"{method}:{route.path}" for route in routes for method in route.methods}))
    for name, kind in {"plan": Plan, "suite": Suite, "site": Site, "reference": ReferenceFile}.items():
        found += fields(kind, f"file {name}")
    for name, where in PRINTED.items():
        module, view = where.rsplit(".", 1)
        sheet = getattr(importlib.import_module(f"trainmark.present.{module}"), view).sheet
        found += fields(next(iter(typing.get_type_hints(sheet).values())), f"json {name}")
    return {(place, word) for place, words in found for word in words}


def frozen():
    lines = (line.partition(": ") for line in FROZEN.read_text().splitlines())
    return {(place, word) for place, _, words in lines for word in words.split()}


if __name__ == "__main__":
    places = {}
    for place, word in sorted(frozen() | current()):
        places.setdefault(place, []).append(word)
    FROZEN.write_text("".join(f"{place}: {' '.join(words)}\n" for place, words in places.items()))
