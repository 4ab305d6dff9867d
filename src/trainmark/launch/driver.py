"""The driver: runs whatever is left to do in a run folder."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection

from trainmark.analysis.parity import judge, verdict_for
from trainmark.analysis.report import make_report
from trainmark.errors import UserError
from trainmark.launch import planning
from trainmark.launch.agents.inventory import Inventory
from trainmark.launch.agents.pool import AgentPool
from trainmark.launch.cluster import Cluster
from trainmark.launch.condensing import condense_run
from trainmark.launch.preflight.batch_search import with_largest_batches
from trainmark.launch.preflight.fitting import with_fitting_steps
from trainmark.launch.preflight.health import watching_health
from trainmark.launch.preflight.host_checks import check_hosts
from trainmark.launch.preflight.parity import check_parity
from trainmark.launch.preflight.scratch import keeping_scratch_clean, prepare_scratch
from trainmark.launch.preflight.tracing import trace_networks, untraced
from trainmark.launch.resume import check_resumable
from trainmark.launch.signals import Stop, StoppedError
from trainmark.launch.trials.rounds import Rounds
from trainmark.launch.trials.runner import Progress, Runner
from trainmark.plan.cases import Case
from trainmark.plan.llm.checks import too_large
from trainmark.plan.options.types import GENERATED
from trainmark.store import atomic_io
from trainmark.store.folder import RunFolder
from trainmark.store.health_records import HealthRecord
from trainmark.store.invocations import OpenInvocation
from trainmark.store.layout import ATTEMPTS, CHECKS, HEALTH, PARITY
from trainmark.store.records import Attempt, FirstResult, LazyTrials, Manifest, Parities, Run, Setup
from trainmark.worker.status import Status


def _retry_attempt(run: Run, leg: int, hosts: Collection[str]) -> Attempt | None:
    """Return what --retry-failed runs again, or None if there is nothing.

    That is every case of a bad host, or without --each-host the cases that have failed.
    """
    report = make_report(run)
    bad_hosts = (
        {host.name: host.faults for host in report.fleet.hosts if host.faults and host.name in hosts}
        if report.fleet
        else {}
    )
    cases = [
        FirstResult(case.id, case.status, case.reason, case.rate.value if case.rate else None)
        for case in report.cases
        if (case.axes.host in bad_hosts if report.fleet else case.status not in (Status.OK, Status.PENDING))
    ]
    return Attempt(leg, cases, bad_hosts) if cases else None


def _with_attempt(run: Run, attempt: Attempt) -> Run:
    """Return the run as it will be read once the attempt is recorded."""
    outlines = {**run.outlines, **{first.case: [] for first in attempt.cases}}
    return dataclasses.replace(
        run,
        trials=LazyTrials(outlines, run.trials.__getitem__),
        summaries=None,
        attempts=[*run.attempts, attempt],
        checks_due=run.manifest.plan.each_host,
    )


def _cases_without_parity(run: Run, setup: Setup) -> list[Case]:
    """Return the cases in a comparison of frameworks whose parity has not been measured."""
    parities = [judge(evidence) for evidence in run.parities]
    compared = [case for case in setup.cases if "framework" in case.varied and not case.unsupported]
    return [case for case in compared if verdict_for([case], parities) == "not measured"]


def _has_work(run: Run, hosts: Collection[str], retry: bool) -> bool:
    if (setup := run.manifest.setup) is None or run.checks_due or run.unrepaired_records:
        return True
    needs_parity = (retry or run.damaged_records or run.missing_records) and _cases_without_parity(run, setup)
    return bool(needs_parity or Rounds(run, setup, hosts).left)


def _prepare_setup(run: Run, inventory: Inventory, say: Callable[[str], None]) -> Setup:
    """Resolve the plan for these hosts, or check that they may resume it, and prepare its data."""
    plan, setup = run.manifest.plan, run.manifest.setup
    if setup:
        sources = check_resumable(run, setup, inventory)
    else:
        setup = planning.make_setup(plan, run.manifest.suite, inventory)
        sources = setup.sources
    planning.warn_of_few_cores(plan, setup, inventory, say)
    for sentence in too_large(setup.cases):
        say(sentence)
    inventory.share(sources)
    if any(case.source == GENERATED for case in setup.cases):
        say("Making images, unless they are cached")
        inventory.generate(setup.size)
    if not plan.each_host:
        inventory.check_shared()
    if run.manifest.setup:
        return setup
    return with_fitting_steps(inventory, with_largest_batches(inventory, setup, plan, say), plan, say)


def _work(
    folder: RunFolder, pool: AgentPool, invocation: OpenInvocation, retry: bool, progress: Progress
) -> None:
    run, cluster, number = folder.read(), pool.cluster, invocation.record.number
    manifest, plan = run.manifest, run.manifest.plan
    if attempt := _retry_attempt(run, number, cluster.names) if retry else None:
        run = _with_attempt(run, attempt)
    if not (attempt or _has_work(run, cluster.names, retry)):
        return
    deadline = cluster.deadline()

    def say(message: str) -> None:
        pool.live.update(doing=message)
        progress.say(message)

    say("Looking at the machine" if len(cluster.hosts) == 1 else f"Looking at {len(cluster.hosts)} hosts")
    inventory = Inventory(pool)
    setup = _prepare_setup(run, inventory, say)
    rounds = Rounds(run, setup, cluster.names)
    prepare_scratch(inventory, setup, plan, [case for case, _ in rounds.trials_left])
    networks = trace_networks(inventory, setup, plan, rounds.trials_left, say)
    if attempt:  # first, so that a repaired host's new inventory is never paired with its old trials
        folder.set_aside(attempt)
        invocation.note_record(ATTEMPTS)
    folder.add(number, inventory.survey())
    if manifest.setup is None:
        folder.write_manifest(dataclasses.replace(manifest, setup=setup))
    environment = inventory.usable[inventory.first].host.environment
    invocation.update(environment=environment, hosts=cluster.names, launch_notes=pool.separate_steps())

    def save_health(record: HealthRecord) -> None:
        folder.add(number, record)
        invocation.note_record(HEALTH)

    with contextlib.ExitStack() as load:
        load.enter_context(keeping_scratch_clean(inventory, setup, plan))
        if plan.each_host:
            load.enter_context(watching_health(inventory, setup, save_health))
        if plan.each_host and (run.checks_due or manifest.setup is None):
            say("Checking each device's arithmetic, and the links between hosts")
            folder.add(number, check_hosts(inventory, setup, manifest, say))
            invocation.note_record(CHECKS)
        left_out = untraced(networks)
        unproven = [case for case in _cases_without_parity(run, setup) if case.id not in left_out]
        if parities := check_parity(inventory, setup, plan, unproven, say):
            folder.add(number, Parities(parities))
            invocation.note_record(PARITY)
        if run.unrepaired_records:
            invocation.update(found_lost=run.unrepaired_records)
        left = rounds.left
        say(
            f"{left} trial{'s' * (left != 1)} at size {setup.size} on {setup.device_model} ({setup.device}), "
            f"saved in {folder.path}"
        )
        try:
            runner = Runner(rounds, setup, plan, inventory, networks, number, progress, manifest.has_bundles)
            runner.run(deadline)
        finally:
            if (notes := pool.separate_steps()) != invocation.record.launch_notes:  # an agent started again
                invocation.update(launch_notes=notes)


def _unwritable(folder: RunFolder, error: OSError) -> StoppedError:
    fix = f". Make room in {folder.path}" if atomic_io.is_full(error) else ""
    return StoppedError(f"Stopped, as the run folder cannot be written: {error}{fix}")


def continue_run(
    folder: RunFolder, cluster: Cluster, stop: Stop, progress: Progress, retry: bool = False
) -> None:
    """Run the remaining trials of a new or resumed run. With `retry`, run the failed cases again.

    Raises StoppedError if the run ends early. Every trial that finished is then on disk.
    """
    try:
        invocation = OpenInvocation(folder.path, cluster.allocation.id if cluster.allocation else None)
    except OSError as error:
        if atomic_io.is_full(error):
            raise _unwritable(folder, error) from error
        raise UserError(f"{folder.path} cannot be written: {error.strerror}. Make it writable.") from error

    def keep_run() -> None:
        invocation.beat()
        if invocation.is_replaced:
            raise StoppedError("Stopped, as another trainmark took over this run after a missed heartbeat")

    def tick() -> None:
        stop.check()
        if invocation.poll_stop_request():
            raise StoppedError("Stopped from the web view")
        keep_run()

    def condense(manifest: Manifest) -> None:
        if manifest.has_bundles:
            with contextlib.suppress(OSError):  # the report can do without, but takes longer
                condense_run(folder, invocation.record.number, keep_run, progress.say)

    with contextlib.closing(invocation):
        try:
            folder.clear_up()
            manifest = folder.manifest()
            inputs = planning.input_folders(manifest.plan, manifest.suite)
            try:
                with contextlib.closing(AgentPool(folder.path, cluster, inputs, tick)) as pool:
                    _work(folder, pool, invocation, retry, progress)
            except StoppedError:
                condense(manifest)
                raise
            condense(manifest)
        except OSError as error:
            raise _unwritable(folder, error) from error
        except StoppedError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, UserError) else f"The driver crashed: {error!r}."
            with contextlib.suppress(OSError):
                invocation.update(error=cause)  # for `submit --wait`, which sees only the folder
            raise
