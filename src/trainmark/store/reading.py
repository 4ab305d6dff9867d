"""Reads all records of a run, and works out what the damaged and the outdated ones leave to be done."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from trainmark.store import layout, lost_records, records
from trainmark.store.current_trials import CurrentTrials, read_current
from trainmark.store.health_records import HealthRecord
from trainmark.store.records import (
    Attempt,
    Checks,
    InventoryRecord,
    Invocation,
    Manifest,
    Parities,
    ParityEvidence,
    Run,
    Setup,
    Submission,
)

T = TypeVar("T")


def _undamaged(numbered: Mapping[int, T | None]) -> list[T]:
    return [record for record in numbered.values() if record]


def _latest_parities(parity_records: list[Parities]) -> list[ParityEvidence]:
    evidence = (parity for record in parity_records for parity in record.evidence)
    return list(
        {
            (parity.workload, parity.framework, parity.stack, parity.data, parity.params): parity
            for parity in evidence
        }.values()
    )


def _are_checks_due(
    setup: Setup,
    invocations: Mapping[int, Invocation | None],
    surveys: Mapping[int, InventoryRecord | None],
    checks: Mapping[int, Checks | None],
    attempts: list[Attempt],
) -> bool:
    """Return whether the host checks of --each-host must run.

    A retry needs new checks. A lost record may have held any host's fault, so all need new ones.
    """
    lost = max(
        (leg for numbered in (surveys, checks) for leg, record in numbered.items() if not record), default=0
    )
    since = [leg for leg in checks if leg > lost]
    if not since or any(attempt.leg > since[-1] for attempt in attempts):
        return True
    seen = {host for number in since if (leg := invocations.get(number)) for host in leg.hosts}
    return bool(lost) and not seen >= {case.axes.host for case in setup.cases}


def read_run(run: Path, manifest: Manifest) -> Run:
    """Read all records of a run. Damaged and missing ones are listed in the result, and raise no error."""
    damaged_records: list[str] = []

    def read(kind: type[T], name: str) -> dict[int, T | None]:
        found = records.read_numbered(kind, run / name)
        lost = (number for number, record in found.items() if not record)
        damaged_records.extend(str(records.numbered_path(Path(name), number)) for number in lost)
        return found

    invocations, surveys, checks = (
        read(Invocation, layout.LEGS),
        read(InventoryRecord, layout.SURVEYS),
        read(Checks, layout.CHECKS),
    )
    # That cases were run again stays known, even if not which.
    attempts = [attempt or Attempt(leg, [], {}) for leg, attempt in read(Attempt, layout.ATTEMPTS).items()]
    parities = _latest_parities(_undamaged(read(Parities, layout.PARITY)))
    health = _undamaged(read(HealthRecord, layout.HEALTH))
    read(Submission, layout.JOBS)
    setup = manifest.setup
    trials = read_current(run, setup, attempts, manifest.has_bundles) if setup else CurrentTrials({}, [])
    measuring = {trial.leg for outlines in records.outlines_of(trials.by_case).values() for trial in outlines}
    is_measured = setup and not setup.is_imported
    missing = lost_records.find_missing(run, _undamaged(invocations), measuring) if is_measured else []
    surveys = {**surveys, **{number: None for name, number in missing if name == layout.SURVEYS}}
    checks = {**checks, **{number: None for name, number in missing if name == layout.CHECKS}}
    attempts += [Attempt(number, [], {}) for name, number in missing if name == layout.ATTEMPTS]
    missing_records = [str(records.numbered_path(Path(name), number)) for name, number in missing]
    repaired = {name for invocation in _undamaged(invocations) for name in invocation.found_lost}
    return Run(
        str(run),
        manifest,
        _undamaged(invocations),
        trials.by_case,
        trials.damaged,
        _undamaged(surveys),
        _undamaged(checks),
        attempts,
        parities,
        damaged_records,
        bool(
            setup
            and manifest.plan.each_host
            and _are_checks_due(setup, invocations, surveys, checks, attempts)
        ),
        missing_records,
        [
            name
            for name in (*damaged_records, *missing_records)
            if name not in repaired and not name.startswith(layout.JOBS)  # no result rests on a job's record
        ],
        health,
        trials.summaries,
    )
