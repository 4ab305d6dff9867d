"""Puts a plan together from a site's defaults, a plan file and the command line, in that order."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainmark.errors import UserError
from trainmark.plan import files
from trainmark.plan.plan import Plan
from trainmark.plan.site import load_site

# Of each pair, a later layer's choice replaces an earlier one's.
_EITHER = {("seconds", "steps"): "the length of a window", ("batch", "global_batch"): "the batch"}


def make_plan(options: Mapping[str, Any], plan_file: Path | None = None) -> Plan:
    layers = [files.load(Plan, plan_file.expanduser(), "plan")] if plan_file else []
    layers.append(files.from_options(Plan, options))
    usual = os.environ.get("TRAINMARK_SITE")
    path = layers[-1].site or layers[0].site or (usual and os.path.abspath(os.path.expanduser(usual))) or None
    site = load_site(path)
    merged: dict[str, Any] = {}
    for layer in (site.defaults, *layers):
        for pair, what in _EITHER.items():
            chosen = [name for name in pair if getattr(layer, name)]
            if len(chosen) == 2:
                both = " and ".join("--" + name.replace("_", "-") for name in pair)
                raise UserError(f"{both} both set {what}. Give one of them.")
            merged = {name: value for name, value in merged.items() if not (chosen and name in pair)}
        merged.update(layer.given())
    plan = Plan().model_copy(update={**merged, "site": path})
    if plan.timeout and plan.seconds and plan.seconds >= plan.timeout:
        raise UserError("Every trial would time out, as --seconds is not below --timeout. Raise --timeout.")
    site.choose_stacks(plan.stack)
    for data in plan.data:
        if not os.path.exists(data.path):
            raise UserError(f"--data {data.name} does not exist (looked for {data.path}). Check the path.")
    return plan
