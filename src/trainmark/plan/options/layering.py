"""Puts a plan together from a site's defaults, a plan file and the command line, in that order."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.errors import OptionError, UserError, suggest
from trainmark.plan import catalog, checkpoints
from trainmark.plan.files import toml_source, validation
from trainmark.plan.files.site import load_site
from trainmark.plan.files.suite import load_suite
from trainmark.plan.options.plan import Plan, Synthetic
from trainmark.plan.options.types import LARGEST, is_config_name, parse_duration
from trainmark.worker.protocol import is_file_name

_SYNTHETIC_TIMEOUT_SECONDS = 6 * 3600.0  # its steps are counted, and on a CPU they are slow
_ACCEPTANCE_ROUNDS, _ACCEPTANCE_WINDOW_SECONDS = 6, 3.0  # six are the fewest that give an interval
# Of each group, a later layer's choice replaces an earlier one's.
_EXCLUSIVE_OPTIONS = {
    ("seconds", "steps", "soak"): "the length of a window",
    ("batch", "global_batch"): "the batch",
}
# An option that stands for several settings replaces those of earlier layers, but not those beside it.
_PRESETS = {
    "quick": ("rounds", "seconds", "steps", "soak"),
    "soak": ("rounds",),
    "epochs": ("soak",),
    "target_accuracy": ("soak",),
}


@dataclass(frozen=True)
class _Layer:
    plan: Plan
    file: Path | None = None  # None for the command line
    table: tuple[str, ...] = ()

    def refusal(self, key: str, message: str) -> UserError:
        return UserError(
            f"{toml_source.place(self.file, (*self.table, key))}: {message}" if self.file else message
        )


def _merge(layers: Sequence[_Layer]) -> dict[str, _Layer]:
    """Return the layer that decides each option."""
    deciding: dict[str, _Layer] = {}
    for layer in layers:
        for group, what in _EXCLUSIVE_OPTIONS.items():
            chosen = [name for name in group if getattr(layer.plan, name)]
            if len(chosen) > 1:
                both = " and ".join("--" + name.replace("_", "-") for name in chosen[:2])
                raise layer.refusal(chosen[1], f"{both} both set {what}. Give one of them.")
            deciding = {name: earlier for name, earlier in deciding.items() if not (chosen and name in group)}
        replaced = {
            name for preset, names in _PRESETS.items() if getattr(layer.plan, preset) for name in names
        }
        deciding = {name: earlier for name, earlier in deciding.items() if name not in replaced}
        deciding.update(dict.fromkeys(layer.plan.model_fields_set, layer))
    return deciding


def _defaults_of_suite(deciding: Mapping[str, _Layer]) -> list[_Layer]:
    """Return the layer below all others. A suite that accepts a cluster has short trials on every host."""
    name, size = (getattr(deciding[key].plan, key) if key in deciding else None for key in ("suite", "size"))
    if not name or (os.path.isabs(name) and not os.path.exists(name)) or not load_suite(name).accepts:
        return []
    window = {} if size == "tiny" else {"seconds": _ACCEPTANCE_WINDOW_SECONDS}
    return [
        _Layer(validation.from_options(Plan, {"each_host": True, "rounds": _ACCEPTANCE_ROUNDS, **window}))
    ]


def _missing_files(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the key and an error message for each file of the plan that does not exist."""
    typed = [("data", data.name, data.path) for data in plan.data if data.path]
    typed += [
        ("strategy", strategy.name, strategy.definition)
        for strategy in plan.strategy
        if is_file_name(strategy.definition)
    ]
    for key, name, path in typed:
        if not (os.path.exists if key == "data" else os.path.isfile)(path):
            yield key, f"--{key} {name} does not exist (looked for {path}). Check the path."
    named = [("workloads", path) for path in plan.workloads if is_file_name(path) or is_config_name(path)]
    if os.path.isabs(plan.suite):
        named.append(("suite", plan.suite))
    for key, path in named:
        if not os.path.exists(path):
            yield key, f"The file {path} cannot be read, as it does not exist. Check the path."


def _conflicts(plan: Plan, typed: Plan) -> Iterator[tuple[str, str]]:
    """Yield the key to change and an error message for each conflict between options."""
    if plan.timeout and (parse_duration(plan.soak) if plan.soak else plan.seconds or 0) >= plan.timeout:
        yield "timeout", "Every trial would time out, as its window is not below --timeout. Raise --timeout."
    collectives = {name for name, definition in catalog.built_in().items() if definition.joins_ranks}
    default_ranks = 2 if plan.workloads and collectives.issuperset(plan.workloads) else 1
    if plan.shapes_links and max(plan.ranks, default=default_ranks) == 1:
        yield "link_rate", "--link-rate shapes the links between ranks, and one rank has none. Add --ranks 2."
    if plan.tests_accuracy and (plan.soak or typed.seconds or typed.steps):
        yield (
            "soak",
            "A run to an accuracy is as long as its epochs. Leave out --seconds, --steps and --soak.",
        )
    if plan.tests_accuracy and (plan.copies or 1) > 1:
        yield "copies", "A run to an accuracy trains one model. Use --ranks instead of --copies."
    if LARGEST in map(str, plan.batch) and (plan.each_host or plan.tests_accuracy):
        yield "batch", "--each-host and an accuracy need one batch for all. Give a number, not --batch max."


def _scratch_conflicts(plan: Plan, typed: Plan) -> Iterator[tuple[str, str]]:
    """Yield a key and an error message if `checkpoint` is named without --scratch, or the reverse."""
    if not (typed.scratch or checkpoints.NAME in plan.workloads):
        return
    entries = load_suite(plan.suite).workloads
    targets = {name: entry.workload or name for name, entry in entries.items() if not entry.command}
    names = plan.workloads or entries
    saving = [name for name in names if (targets.get(name) if name in entries else name) == checkpoints.NAME]
    if typed.scratch and not saving:
        yield "scratch", "None of these workloads takes --scratch. Name checkpoint, which measures storage."
    if not plan.scratch and set(saving) - set(plan.skip):
        yield "workloads", "checkpoint needs a folder on the storage to measure. Give --scratch DIR."


@contextlib.contextmanager
def planned(options: Mapping[str, Any], plan_file: Path | None = None) -> Iterator[Plan]:
    """Yield the plan that the site's defaults, the plan file and the options make together.

    An OptionError from inside the `with` block is given the file and line that set its option.
    """
    layers = [_Layer(validation.load(Plan, plan_file, "plan"), plan_file)] if plan_file else []
    layers.append(typed := _Layer(validation.from_options(Plan, options)))
    default_site = os.environ.get("TRAINMARK_SITE", "").strip()
    path = (
        typed.plan.site
        or layers[0].plan.site
        or (default_site and os.path.abspath(os.path.expanduser(default_site)))
    )
    site = load_site(path)
    layers.insert(0, _Layer(site.defaults, Path(path), ("defaults",)))
    deciding = _merge([*_defaults_of_suite(_merge(layers)), *layers])
    chosen = {name: getattr(layer.plan, name) for name, layer in deciding.items()}
    if "param" in chosen:  # each name is an option of its own
        chosen["param"] = {name: values for layer in layers for name, values in layer.plan.param.items()}
    plan = Plan().model_copy(update={**chosen, "site": path or None})
    try:
        site.choose_stacks(plan.stack)
        for key, message in itertools.chain(
            _conflicts(plan, typed.plan), _missing_files(plan), _scratch_conflicts(plan, typed.plan)
        ):
            raise OptionError(key, message)
        yield plan
    except OptionError as error:
        raise deciding.get(error.key, typed).refusal(error.key, str(error)) from error


def make_plan(options: Mapping[str, Any], plan_file: Path | None = None) -> Plan:
    """Return the plan that the site's defaults, the plan file and the options make together."""
    with planned(options, plan_file) as plan:
        return plan


def synthetic_plan(synthetic: Synthetic, ranks: int, options: Mapping[str, Any]) -> Plan:
    """Return the plan for one trial of Horovod's synthetic benchmark.

    Of a site's defaults, it takes only where to run, in which stack, and the timeout.
    """
    if synthetic.model not in (known := catalog.known_classifiers()):
        raise UserError(
            f"--model: torchvision has no classifier '{synthetic.model}'.{suggest(synthetic.model, known)}"
        )
    given = make_plan(options)
    if len(given.stack) > 1:
        raise UserError(
            "synthetic prints the result of one stack. Give one, or compare them with `trainmark run`."
        )
    kept: tuple[str, ...] = (
        "site",
        "hosts",
        "launcher",
        "interface",
        "rendezvous",
        "device",
        "stack",
        "ranks_per_node",
    )
    kept += ("start_timeout",)
    fixed = {
        "workloads": [synthetic.model],
        "size": "full",
        "batch": [synthetic.batch_size],
        "ranks": validation.from_options(Plan, {"ranks": ranks}).ranks,
        "copies": 1,
    }
    fixed.update(rounds=1, timeout=given.timeout or _SYNTHETIC_TIMEOUT_SECONDS, synthetic=synthetic)
    return Plan().model_copy(update={**{name: getattr(given, name) for name in kept}, **fixed})
