"""Takes a run folder from wherever it stands to its end."""

import contextlib
import dataclasses
from collections.abc import Collection

from trainmark.analysis.parity import judge, verdict_for
from trainmark.analysis.report import make_report
from trainmark.errors import UserError
from trainmark.launch import planning
from trainmark.launch.acceptance import check_hosts
from trainmark.launch.batches import with_largest_batches
from trainmark.launch.cluster import Cluster
from trainmark.launch.fleet import Fleet
from trainmark.launch.networks import trace_networks, untraced
from trainmark.launch.parity import check_parity
from trainmark.launch.rounds import Progress, Rounds
from trainmark.launch.signals import Stop, StoppedError
from trainmark.launch.workshop import Workshop
from trainmark.plan.cases import Case
from trainmark.plan.values import GENERATED
from trainmark.store.folder import RunFolder
from trainmark.store.legs import OpenLeg
from trainmark.store.records import Attempt, FirstResult, Parities, Run, Setup


def _to_retry(run: Run, leg: int, hosts: Collection[str]) -> Attempt | None:
    """Every case of a bad host, or without --each-host the cases that are not ok."""
    report = make_report(run)
    bad = (
        {one.name: one.faults for one in report.fleet.hosts if one.faults and one.name in hosts}
        if report.fleet
        else {}
    )
    cases = [
        FirstResult(case.id, case.status, case.reason, case.rate.value if case.rate else None)
        for case in report.cases
        if (case.axes.host in bad if report.fleet else case.status not in ("ok", "pending"))
    ]
    return Attempt(leg, cases, bad) if cases else None


def _without(run: Run, cases: Collection[str]) -> Run:
    return dataclasses.replace(
        run, trials={name: own for name, own in run.trials.items() if name not in cases}
    )


def _unproven(run: Run, setup: Setup) -> list[Case]:
    """Cases in a comparison of frameworks whose parity has not been measured."""
    parities = [judge(one) for one in run.parities]
    compared = [case for case in setup.cases if "framework" in case.varied and not case.unsupported]
    return [case for case in compared if verdict_for([case], parities) == "not measured"]


def _work(folder: RunFolder, workshop: Workshop, leg: OpenLeg, retry: bool, progress: Progress) -> None:
    run, cluster, number = folder.read(), workshop.cluster, leg.record.number
    manifest, setup = run.manifest, run.manifest.setup
    attempt = _to_retry(run, number, cluster.names) if retry else None
    unchecked = manifest.plan.each_host and (not run.checks or attempt is not None)
    if setup and not (
        attempt
        or unchecked
        or (retry and _unproven(run, setup))
        or Rounds(run, setup, cluster.names).trials_left
    ):
        return
    deadline = cluster.deadline()

    def say(message: str) -> None:
        workshop.live.update(doing=message)
        progress.say(message)

    say("Looking at the machine" if len(cluster.hosts) == 1 else f"Looking at {len(cluster.hosts)} hosts")
    fleet = Fleet(workshop)
    if setup:
        sources = planning.check_resumable(run, setup, fleet, attempt.hosts if attempt else ())
    else:
        setup = planning.make_setup(manifest.plan, manifest.suite, fleet)
        sources = setup.sources
    fleet.share(sources)
    if any(case.source == GENERATED for case in setup.cases):
        say("Making images, unless they are cached")
        fleet.generate(setup.size)
    if not manifest.plan.each_host:
        fleet.check_shared()
    if manifest.setup is None:
        setup = with_largest_batches(fleet, setup, manifest.plan, say)
    again = {first.case for first in attempt.cases} if attempt else set()
    rounds = Rounds(_without(run, again), setup, cluster.names)
    networks = trace_networks(fleet, setup, manifest.plan, rounds.trials_left, say)
    folder.add(number, fleet.survey())
    if manifest.setup is None:
        folder.write_manifest(dataclasses.replace(manifest, setup=setup))
    leg.update(environment=fleet.usable[fleet.first].host.environment, hosts=cluster.names)
    if attempt:
        folder.set_aside(attempt)
    if unchecked:
        say("Checking each device's arithmetic, and the links between hosts")
        folder.add(number, check_hosts(fleet, setup, manifest.plan.seed))
    unproven = [case for case in _unproven(run, setup) if case.id not in untraced(networks)]
    if parities := check_parity(fleet, setup, manifest.plan, unproven, say):
        folder.add(number, Parities(parities))
    say(
        f"{len(rounds.trials_left)} trials at size {setup.size} on {setup.device_model} ({setup.device}), "
        f"saved in {folder.path}"
    )
    rounds.run(fleet, number, deadline, networks, progress)


def continue_run(
    folder: RunFolder, cluster: Cluster, stop: Stop, progress: Progress, retry: bool = False
) -> None:
    """Raises StoppedError if it ends early; every trial that finished is then on disk."""
    try:
        leg = OpenLeg(folder.path, cluster.allocation.id if cluster.allocation else None)
    except OSError as error:
        raise UserError(f"{folder.path} cannot be written: {error.strerror}. Make it writable.") from error

    def tick() -> None:
        leg.beat()
        stop.check()

    with contextlib.closing(leg):
        try:
            manifest = folder.manifest()
            inputs = planning.input_folders(manifest.plan, manifest.suite)
            with contextlib.closing(Workshop(folder.path, cluster, inputs, tick)) as workshop:
                _work(folder, workshop, leg, retry, progress)
        except OSError as error:
            raise StoppedError(f"Stopped, as the run folder cannot be written: {error}") from error
        except StoppedError:
            raise
        except Exception as error:  # for `submit --wait`, which sees only the folder
            leg.update(
                error=str(error) if isinstance(error, UserError) else f"The driver crashed: {error!r}."
            )
            raise
