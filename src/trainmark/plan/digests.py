"""Digests of what a run measured. Run folders keep them, so one input has one digest in every release.

They leave out paths, which differ from one machine to the next, and every field that is at its default,
so that a release may add one. A default must therefore never change its meaning.
"""

import hashlib
import json
import os
import shlex
from typing import Any

from pydantic import BaseModel

from trainmark.plan.files.suite import Entry, Suite
from trainmark.plan.options.plan import Plan

# Whoever runs a plan may choose where and with what software. The suite has a separate digest.
_IGNORED_OPTIONS = {
    "site",
    "hosts",
    "launcher",
    "interface",
    "rendezvous",
    "start_timeout",
    "out",
    "scratch",
    "stack",
    "timeout",
    "suite",
}


def digest(value: Any) -> str:
    """Return the SHA-256 of a value's JSON, with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stated(table: BaseModel, *left_out: str) -> dict[str, Any]:
    """Return the fields that are not at their defaults."""
    return table.model_dump(exclude=set(left_out), exclude_defaults=True)


def _without_paths(plan: Plan) -> dict[str, list[str]]:
    return {
        "workloads": [*map(os.path.basename, plan.workloads)],
        "script": [shlex.join(line.words) for line in plan.script],
        "data": [data.name for data in plan.data],
        "strategy": [os.path.basename(strategy.name) for strategy in plan.strategy],
        "link_rate": [link.name for link in plan.link_rate],
    }


def measured_options(plan: Plan) -> dict[str, Any]:
    """Return the options that decide what a plan measures, to compare two plans.

    The result includes the defaults, and is never stored.
    """
    return {**plan.model_dump(exclude=_IGNORED_OPTIONS), **_without_paths(plan)}


def plan_digest(plan: Plan) -> str:
    names = _without_paths(plan)
    return digest({name: names.get(name, value) for name, value in stated(plan, *_IGNORED_OPTIONS).items()})


def _entry(entry: Entry) -> dict[str, Any]:
    names = {"workload": os.path.basename(entry.workload or ""), "data": entry.data and entry.data.name}
    return {name: names.get(name, value) for name, value in stated(entry, "folder").items()}


def suite_digest(suite: Suite) -> str:
    entries = {name: _entry(entry) for name, entry in suite.workloads.items()}
    return digest({**stated(suite, "workloads"), "workloads": entries})
