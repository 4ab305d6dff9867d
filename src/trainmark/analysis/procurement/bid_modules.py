"""Checks the local modules that a bid's trials imported against the buyer's own files."""

import os
from collections.abc import Iterator

from trainmark.analysis.local_modules import imported_by
from trainmark.errors import UserError
from trainmark.plan import selection
from trainmark.plan.files.suite import Suite
from trainmark.plan.options.plan import Plan
from trainmark.store.records import Run, Setup
from trainmark.worker.protocol import LocalModule


def _departure(module: LocalModule, buyers_file: str) -> str | None:
    """Compare a module with the buyer's: the one at its path, or else the one that its name finds."""
    folder, stem = os.path.dirname(buyers_file), module.name.replace(".", os.sep)
    for name in (module.path, f"{stem}.py", os.path.join(stem, "__init__.py")):
        if os.path.isfile(path := os.path.normpath(os.path.join(folder, name))):
            is_same = selection.file_digest(path) == module.digest
            return None if is_same else f"its module {module.path} is not the plan's"
    return f"it imported {module.path}, which is not among the plan's files"


def module_departures(plan: Plan, suite: Suite, run: Run, setup: Setup) -> Iterator[str]:
    """Yield a departure for each local module that the buyer lacks, or has in another version."""
    try:
        entries = selection.select(plan, suite)
    except UserError:
        return  # its cases depart from the plan already
    strategies = {os.path.basename(choice.definition): choice.definition for choice in plan.strategy}
    found: dict[tuple[LocalModule, str], None] = {}
    for case in setup.cases:
        entry = entries.get(case.workload)
        buyers_files = {
            case.strategy.definition: strategies.get(os.path.basename(case.strategy.definition)),
            case.definition.definition: (entry.workload or entry.script_path) if entry else None,
        }
        for trial in run.trials[case.id]:
            for file, module in imported_by(case, trial):
                found.update({(module, own): None} if (own := buyers_files[file]) else {})
    yield from filter(None, (_departure(module, buyers_file) for module, buyers_file in found))
