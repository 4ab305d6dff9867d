"""The form for a new run. Only numbers and values that the server offered reach the command line."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence

from trainmark.errors import OptionError, UserError
from trainmark.plan import catalog, checkpoints, selection
from trainmark.plan.axes import TORCH_ONLY_AXES, starting_with
from trainmark.plan.files.site import DEFAULT_STACK, load_site
from trainmark.plan.files.suite import BUILT_IN, load_suite
from trainmark.plan.options import frameworks
from trainmark.plan.options.frameworks import FRAMEWORKS, TORCH
from trainmark.plan.options.layering import make_plan
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.strategies import STRATEGIES
from trainmark.plan.options.types import GENERATED, SYNTHETIC
from trainmark.web.form_defaults import describe_defaults
from trainmark.web.form_devices import Devices
from trainmark.web.form_fields import Field, Kind, without_flags
from trainmark.worker.host.packages import installed_version
from trainmark.worker.protocol import ACCELERATORS, FP8, PRECISIONS, SIZES, TUNINGS

Choices = Mapping[str, Sequence[str]]
WHOLE_FORM = ""  # the key of a problem that belongs to no field


class Form:
    """The form's fields, and the checks on what a browser posts."""

    def __init__(self, site: str | None, data: Sequence[str]) -> None:
        plan = make_plan({**({"site": site} if site else {}), **({"data": data} if data else {})})
        self._site, self._site_path = load_site(plan.site), plan.site
        self._default_plan = self._plan({})
        self.hosts = [host.name for host in plan.hosts or self._site.hosts]
        self.devices = Devices(plan)
        self._data = {
            GENERATED: GENERATED,
            SYNTHETIC: SYNTHETIC,
            **{source.name: source.path or source.name for source in plan.data},
        }
        looked_up: Choices = {
            "precision": (*PRECISIONS, FP8),
            "framework": [*FRAMEWORKS],
            "tuning": TUNINGS,
            "strategy": [*STRATEGIES],
            "stack": [*dict.fromkeys([DEFAULT_STACK, *self._site.stacks])],
            "data": [*self._data],
        }
        workloads = [name for name in catalog.built_in() if plan.scratch or name != checkpoints.NAME]
        self.fields = [
            Field("suite", "Suite", Kind.SINGLE, BUILT_IN),
            Field("workloads", "Workloads", Kind.MULTIPLE, workloads),
            Field("classifiers", "torchvision's classifiers", Kind.MULTIPLE, catalog.known_classifiers()),
            Field("size", "Size", Kind.SINGLE, SIZES),
            Field("device", "Device", Kind.SINGLE, ("cpu", *ACCELERATORS)),
            Field("rounds", "Rounds", Kind.INTEGER),
            Field("seconds", "Window, seconds", Kind.NUMBER),
            Field("layers", "Layers, of an LLM", Kind.INTEGER),
        ]
        for axis in starting_with(
            "batch", "ranks", "precision", "framework", "tuning", "strategy", "link_rate"
        ):
            offered = looked_up.get(axis.name, axis.choices)
            kind = Kind.MULTIPLE if offered else Kind.BATCHES if axis.name == "batch" else Kind.INTEGERS
            self.fields.append(Field(axis.name, axis.label, kind, offered))

    def shown_fields(self) -> list[Field]:
        """Return the fields, with only the devices that have been found."""
        return [
            dataclasses.replace(field, options=self.devices.kinds) if field.name == "device" else field
            for field in self.fields
        ]

    def _field_problems(self, chosen: Choices) -> dict[str, str]:
        known = self.shown_fields() if self.devices.are_known else self.fields
        fields, problems = {field.name: field for field in known}, {}
        for name, values in chosen.items():
            if name not in fields:
                problems[WHOLE_FORM] = f"The form has no field '{name:.40}'. Load it again."
            elif problem := fields[name].problem(values):
                problems[name] = problem
        return problems

    def _options(self, chosen: Choices) -> dict[str, list[str]]:
        labels = {field.name: f"{field.title}: " for field in self.fields}
        for name, problem in self._field_problems(chosen).items():
            raise UserError(labels.get(name, "") + problem)
        options = dict[str, list[str]]()
        for name, values in chosen.items():
            for value in filter(None, map(str.strip, values)):
                options.setdefault("workloads" if name == "classifiers" else name, []).append(
                    self._data[value] if name == "data" else value
                )
        return {**options, **({"site": [self._site_path]} if self._site_path else {})}

    def _plan(self, options: Choices) -> Plan:
        single = {"suite", "size", "device", "rounds", "seconds", "layers", "site"}
        given = {name: values[-1] if name in single else values for name, values in options.items()}
        return make_plan({**given, **({"site": self._site_path} if self._site_path else {})})

    def _checked_plan(self, options: Choices) -> Plan:
        plan = self._plan(options)
        selection.select(plan, load_suite(plan.suite))
        return plan

    def reworded(self, message: str) -> str:
        """Return a message of the command line, with the form's labels in place of its flags."""
        return without_flags(message, self.fields)

    def problems(self, chosen: Choices) -> dict[str, str]:
        """Return what keeps these choices from running, by the field to change."""
        if problems := self._field_problems(chosen):
            return problems
        try:
            self._checked_plan(self._options(chosen))
        except UserError as error:
            keys = [cause.key for cause in (error, error.__cause__) if isinstance(cause, OptionError)]
            name = next((field.name for field in self.fields if field.name in keys), WHOLE_FORM)
            return {name: self.reworded(str(error))}
        return {}

    def defaults(self, chosen: Choices) -> dict[str, str]:
        """Return what each field stands for if it is left empty, with this suite, size and device."""
        deciding = {name: chosen.get(name, []) for name in ("suite", "size", "device")}
        plan = self._default_plan
        with contextlib.suppress(UserError):
            plan = self._plan(self._options(deciding))
        return describe_defaults(self._default_plan, plan, self.devices.automatic)

    def warnings(self, chosen: Choices) -> list[str]:
        """Return a warning for each chosen framework that is missing or cannot run the other choices."""
        options, messages = self._options(chosen), []
        workloads = options.get("workloads", [])
        untranslatable = [
            name for name in workloads if not catalog.built_in().get(name, catalog.CLASSIFIER).translates
        ]
        for name in (name for name in options.get("framework", []) if name != TORCH):
            framework, stacks = FRAMEWORKS[name], options.get("stack", [DEFAULT_STACK])
            is_default_stack = all(self._site.home(stack, name) == DEFAULT_STACK for stack in stacks)
            if is_default_stack and not all(
                installed_version(package, package) for package in framework.packages
            ):
                messages.append(
                    f"{framework.title} is not installed. Run {framework.install_command(sys.executable)}."
                )
            if untranslatable or not workloads:
                messages.append(f"{name} cannot run {', '.join(untranslatable) or 'most of a suite'}.")
            asked = {axis.name: options.get(axis.name, [axis.default]) for axis in TORCH_ONLY_AXES}
            for strategy, *combination in itertools.product(
                options.get("strategy", ["ddp"]), *asked.values()
            ):
                values = dict(zip(asked, combination, strict=True))
                if reason := frameworks.why_not(name, has_own_strategy=strategy != "ddp", values=values):
                    messages.append(f"In {name}, {reason}.")
            if {"xpu", "mps"} & {*options.get("device", [])}:
                messages.append(f"{name} cannot run {frameworks.LIMITS['device']}.")
        return list(dict.fromkeys(map(self.reworded, messages)))

    def arguments(self, chosen: Choices) -> list[str]:
        """Check the choices, and return them as arguments for `trainmark run`."""
        options = self._options(chosen)
        self._checked_plan(options)
        workloads = options.pop("workloads", [])
        flags = [
            f"--{name.replace('_', '-')}={value}" for name, values in options.items() for value in values
        ]
        return [*workloads, *flags]
