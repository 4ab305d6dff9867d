"""The `run` command."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from trainmark.cli import options as shared
from trainmark.cli.options import PLAN, WHERE, given, takes
from trainmark.cli.output import NOT_OK, Format, Full, deliver
from trainmark.cli.results.check import load_references, report_and_check
from trainmark.errors import UserError


@takes({**PLAN, **WHERE})
def run(
    plan: shared.PlanFile = None,
    out: shared.Out = None,
    resume: shared.Resume = None,
    retry_failed: shared.RetryFailed = False,
    trust: shared.Trust = False,
    reference: shared.ReferenceFile = None,
    junit: shared.Junit = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the cases and an estimate of time.")
    ] = False,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="With --dry-run: plan for this card, such as h100-sxm, without having one."
        ),
    ] = None,
    full: Full = False,
    format_name: Format = "text",
    **options: Any,
) -> None:
    """Train workloads in shuffled rounds, verify each trial, and report.

    An axis takes a comma list, and its first value is the baseline that the others are compared with.
    """
    from trainmark.launch.signals import Stop

    options = given(options)
    shared.check_resume(
        resume, retry_failed, trust, {**options, "plan": plan, "out": out, "dry_run": dry_run}
    )
    if gpu is not None and not dry_run:
        raise UserError(
            "--gpu names a card to plan for, so it needs --dry-run. A run uses the devices that it finds: "
            "choose their kind with --device, and their number with --ranks."
        )
    if gpu is not None:
        _preview_for_card(gpu, options, plan, format_name)
        return
    if dry_run:
        _preview(options, plan, format_name)
        return
    stop = Stop().listen()  # first: a scheduler's warning can come within seconds

    from trainmark.cli.measuring.execution import begin, execute_run, reopen
    from trainmark.plan.options.layering import planned

    references = load_references(reference, junit)
    passed = False
    with contextlib.ExitStack() as scope:
        if resume:
            folder, cluster = reopen(resume, options, trust)
        else:
            folder, cluster = begin(scope.enter_context(planned(options, plan)), out)
        with execute_run(folder, cluster, stop, is_new=not resume, retry=retry_failed) as report:
            passed = report_and_check(report, references, junit, format_name, full)
    raise typer.Exit(0 if passed else NOT_OK)


def _preview_for_card(gpu: str, options: dict[str, Any], plan_file: Path | None, format_name: str) -> None:
    """Show the cases on hosts that are only assumed, so that no process is started."""
    from trainmark.plan.estimates.card import assumed_hosts, planned_card
    from trainmark.plan.estimates.expected import assumed_size, expected_cases
    from trainmark.plan.estimates.records import assumptions
    from trainmark.plan.files.site import load_site
    from trainmark.plan.files.suite import load_suite
    from trainmark.plan.options.layering import planned
    from trainmark.plan.options.plan import timing
    from trainmark.present.views.preview import PREVIEW, make_preview

    with planned(options, plan_file) as plan:
        card = planned_card(gpu, plan, load_site(plan.site).cards)
        hosts = assumed_hosts(card, plan)
        cases = expected_cases(plan, load_suite(plan.suite), hosts, "cuda")
    assumed = assumptions(card, len(hosts), hosts[0].slots)
    preview = make_preview(cases, timing(plan, assumed_size(plan)), "cuda", card, assumed)
    deliver(PREVIEW.render(preview, format_name))


def _preview(options: dict[str, Any], plan_file: Path | None, format_name: str) -> None:
    from trainmark.launch.agents.inventory import Inventory
    from trainmark.launch.agents.pool import temporary_agent_pool
    from trainmark.launch.cluster import find_cluster
    from trainmark.launch.planning import input_folders, make_setup
    from trainmark.launch.preflight.tracing import trace_networks
    from trainmark.plan.estimates.card import Card
    from trainmark.plan.files.cards import find_card
    from trainmark.plan.files.site import load_site
    from trainmark.plan.files.suite import load_suite
    from trainmark.plan.options.layering import planned
    from trainmark.present.views.preview import PREVIEW, make_preview

    with planned(options, plan_file) as plan:
        suite = load_suite(plan.suite)
        with temporary_agent_pool(find_cluster(plan), input_folders(plan, suite)) as pool:
            setup = make_setup(plan, suite, inventory := Inventory(pool))
            inventory.share(setup.sources)
            trace_networks(inventory, setup, plan, [(case, 1) for case in setup.cases], lambda message: None)
    known = find_card(setup.device_model, load_site(plan.site).cards) if setup.device == "cuda" else None
    preview = make_preview(setup.cases, setup.timing, setup.device, Card(*known) if known else None)
    deliver(PREVIEW.render(preview, format_name))
