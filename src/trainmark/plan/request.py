"""Puts a plan together from a site's defaults, a plan file and the command line, in that order."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainmark.errors import UserError, suggest
from trainmark.plan import catalog, files
from trainmark.plan.plan import Plan, Synthetic
from trainmark.plan.site import load_site
from trainmark.plan.values import LARGEST, parse_duration
from trainmark.worker.protocol import is_file_name

_SYNTHETIC_TIMEOUT_SECONDS = 6 * 3600.0  # its steps are counted, and on a CPU they are slow
# Of each group, a later layer's choice replaces an earlier one's.
_EITHER = {("seconds", "steps", "soak"): "the length of a window", ("batch", "global_batch"): "the batch"}


def make_plan(options: Mapping[str, Any], plan_file: Path | None = None) -> Plan:
    layers = [files.load(Plan, plan_file.expanduser(), "plan")] if plan_file else []
    layers.append(files.from_options(Plan, options))
    usual = os.environ.get("TRAINMARK_SITE")
    path = layers[-1].site or layers[0].site or (usual and os.path.abspath(os.path.expanduser(usual))) or None
    site = load_site(path)
    merged: dict[str, Any] = {}
    for layer in (site.defaults, *layers):
        for group, what in _EITHER.items():
            chosen = [name for name in group if getattr(layer, name)]
            if len(chosen) > 1:
                both = " and ".join("--" + name.replace("_", "-") for name in chosen[:2])
                raise UserError(f"{both} both set {what}. Give one of them.")
            merged = {name: value for name, value in merged.items() if not (chosen and name in group)}
        merged.update(layer.given())
    plan = Plan().model_copy(update={**merged, "site": path})
    if plan.timeout and (parse_duration(plan.soak) if plan.soak else plan.seconds or 0) >= plan.timeout:
        raise UserError("Every trial would time out, as its window is not below --timeout. Raise --timeout.")
    site.choose_stacks(plan.stack)
    for strategy in plan.strategy:
        if is_file_name(strategy.definition) and not os.path.isfile(strategy.definition):
            raise UserError(
                f"--strategy {strategy.name} does not exist (looked for {strategy.definition}). "
                "Check the path."
            )
    if plan.shapes_links and max(plan.ranks, default=1) == 1:
        raise UserError("--link-rate shapes the links between ranks, and one rank has none. Add --ranks 2.")
    if plan.tests_accuracy and (plan.soak or {"seconds", "steps"} & layers[-1].model_fields_set):
        raise UserError(
            "A run to an accuracy is as long as its epochs. Leave out --seconds, --steps and --soak."
        )
    if plan.tests_accuracy and (plan.copies or 1) > 1:
        raise UserError("A run to an accuracy trains one model. Use --ranks instead of --copies.")
    if LARGEST in map(str, plan.batch) and (plan.each_host or plan.tests_accuracy):
        raise UserError("--each-host and an accuracy need one batch for all. Give a number, not --batch max.")
    for data in plan.data:
        if data.path and not os.path.exists(data.path):
            raise UserError(f"--data {data.name} does not exist (looked for {data.path}). Check the path.")
    return plan


def synthetic_plan(own: Synthetic, ranks: int, options: Mapping[str, Any]) -> Plan:
    """One trial of the original's work. Of a site's defaults it takes only where and in what to run."""
    if own.model not in (known := catalog.known_classifiers()):
        raise UserError(f"--model: torchvision has no classifier '{own.model}'.{suggest(own.model, known)}")
    given = make_plan(options)
    if len(given.stack) > 1:
        raise UserError(
            "synthetic prints the result of one stack. Give one, or compare them with `trainmark run`."
        )
    kept = ("site", "hosts", "launcher", "interface", "rendezvous", "device", "stack", "ranks_per_node")
    fixed = {
        "workloads": [own.model],
        "size": "full",
        "batch": [own.batch_size],
        "ranks": [ranks],
        "copies": 1,
    }
    fixed.update(rounds=1, timeout=given.timeout or _SYNTHETIC_TIMEOUT_SECONDS, synthetic=own)
    return Plan().model_copy(update={**{name: getattr(given, name) for name in kept}, **fixed})
