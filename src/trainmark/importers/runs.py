"""Writes observations as a run. Observations with the same workload and settings are rounds of one case."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from trainmark import __version__
from trainmark.errors import UserError
from trainmark.importers.logs.nccl_tests import collective_name
from trainmark.plan.cases import UNSTATED, Axes, Case, imported_id
from trainmark.plan.catalog import IMPORTED, Definition
from trainmark.plan.files.suite import Entry, Suite
from trainmark.plan.options.import_options import ImportOptions
from trainmark.plan.options.plan import Plan, Timing
from trainmark.plan.scorings import scorings
from trainmark.store import invocations
from trainmark.store.artifacts.observations import NCCL_TESTS, UNNAMED_UNITS, Observation
from trainmark.store.claims import claim, filling
from trainmark.store.folder import RunFolder
from trainmark.store.records import FORMAT, Manifest, Setup, TrialOutcome
from trainmark.store.trials import TrialFolder

_STATED = (
    "batch",
    "precision",
    "ranks",
    "copies",
    "framework",
    "strategy",
    "data",
    "stack",
    "global_batch",
    "micro_batch",
    "sequence",
    "tp",
    "pp",
    "setting",
)


def _agrees(observation: Observation, name: str, value: object) -> bool:
    if name == "workload" and observation.tool == NCCL_TESTS:
        value = collective_name(str(value))
    return str(getattr(observation, name)).lower() == str(value).lower()


def supply(
    observations: Sequence[Observation], options: ImportOptions, say: Callable[[str], None]
) -> list[Observation]:
    """Return the observations with the facts that they lack filled in from the options.

    An option never overrides a log. If it conflicts with one, that is reported through `say`, or is an error
    if no log lacks the fact.
    """
    found = list(observations)
    for name, value in options.facts().items():
        unstated = UNNAMED_UNITS if name == "unit" else (None,)
        stated = [observation for observation in found if getattr(observation, name) not in unstated]
        conflicting = next(
            (observation for observation in stated if not _agrees(observation, name, value)),
            None,
        )
        if conflicting:
            flag = f"--{name.replace('_', '-')}"
            clash = f"{flag} is {value}, but {conflicting.source} says {getattr(conflicting, name)}."
            if len(stated) == len(found):
                raise UserError(f"{clash} Options only supply what a log does not say. Leave it out.")
            say(f"{clash} Logs that state a value keep it.")
        found = [
            dataclasses.replace(observation, **{name: value})
            if getattr(observation, name) in unstated
            else observation
            for observation in found
        ]
    return found


def _axes(observation: Observation) -> Axes:
    stated = {name: getattr(observation, name) for name in _STATED if getattr(observation, name)}
    return dataclasses.replace(
        UNSTATED, tool=observation.tool, device_model=observation.device_model or observation.device, **stated
    )


def _cases(observations: Sequence[Observation]) -> list[tuple[Case, list[Observation]]]:
    blocks: dict[str, dict[tuple[Axes, str], list[Observation]]] = {}
    for observation in observations:
        name = (observation.workload or observation.tool.partition(":")[0]).lower()
        blocks.setdefault(name, {}).setdefault((_axes(observation), observation.unit), []).append(observation)
    found = []
    for workload, block in blocks.items():
        rows = [vars(axes) for axes, _ in block]
        varied = [axis for axis in rows[0] if len({row[axis] for row in rows}) > 1]
        shares = {axes.ranks and axes.global_batch and axes.global_batch / axes.ranks for axes, _ in block}
        if len(shares) == 1 and all(shares):  # in weak scaling it only follows the ranks
            varied = [axis for axis in varied if axis != "global_batch"]
        if not all(rounds[0].workload for rounds in block.values()):
            varied = []  # they may be of different models, so nothing compares them
        if "setting" in varied or any(axes.tool == NCCL_TESTS for axes, _ in block):
            varied = []  # other loads and other sizes of message are other work
        for (axes, unit), rounds in block.items():
            case = Case(
                id=imported_id(workload, axes, unit),
                workload=workload,
                definition=Definition(
                    definition=IMPORTED,
                    summary="",
                    unit=unit,
                    batch={},
                    trains=False,
                    is_inference=rounds[0].is_inference,
                ),
                axes=axes,
                weight=rounds[0].weight,
                varied={axis: getattr(axes, axis) or "unstated" for axis in varied},
            )
            found.append((case, rounds))
    return found


def _setup(cases: list[Case], rounds: int, observations: Sequence[Observation]) -> Setup:
    devices = {observation.device for observation in observations}
    return Setup(
        size="",
        device=(devices.pop() or "").lower() if len(devices) == 1 else "",
        device_model=" + ".join(sorted({case.axes.device_model or "unknown" for case in cases})),
        timing=Timing(rounds, 0.0, None, 0, 0.0, 0.0),
        stacks={},
        sources={},
        cases=cases,
        scorings=scorings(Plan(), cases),
    )


def write_run(observations: Sequence[Observation], out: Path | None, date: str | None) -> RunFolder:
    """Write the observations to a new run folder, and return the folder."""
    cases = _cases(observations)
    setup = _setup([case for case, _ in cases], max(len(rounds) for _, rounds in cases), observations)
    weights = {case.workload: Entry(weight=case.weight) for case in setup.cases if case.weight}
    suite = Suite(name=IMPORTED, workloads=weights)
    created = date or min(observation.started or "" for observation in observations) or invocations.now()
    with claim(out) as (path, made), filling(path, made):
        for case, rounds in cases:
            for number, observation in enumerate(rounds, 1):
                outcome = TrialOutcome(
                    observation.status, observation.reason, 0, observation.started or created, 0.0
                )
                TrialFolder(path, case, number).keep_imported(observation, outcome)
        folder = RunFolder(path)
        folder.write_manifest(Manifest(FORMAT, __version__, created, Plan(), suite, setup=setup))
    return folder
