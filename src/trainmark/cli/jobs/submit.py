"""The `submit` command."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainmark.cli import options as shared
from trainmark.cli.options import JOB, PLAN, WHERE, given, takes
from trainmark.cli.output import NOT_OK, STOPPED, Format, Full, deliver
from trainmark.cli.results.check import load_references, report_and_check
from trainmark.errors import UserError

if TYPE_CHECKING:
    from trainmark.analysis.report import Report
    from trainmark.launch.submission import Queued
    from trainmark.plan.estimates.card import Card
    from trainmark.plan.files.site import JobOptions
    from trainmark.plan.job_split import JobPlan


@takes({**PLAN, **WHERE, **JOB})
def submit(
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="slurm, oar or pbs. [default: the one that is installed]"),
    ] = None,
    split: Annotated[bool, typer.Option("--split", help="One job for each number of nodes.")] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow the job, and return the run's exit code.")
    ] = False,
    plan: shared.PlanFile = None,
    out: shared.Out = None,
    resume: shared.Resume = None,
    retry_failed: shared.RetryFailed = False,
    trust: shared.Trust = False,
    reference: shared.ReferenceFile = None,
    junit: shared.Junit = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script and an estimate.")] = False,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Estimate memory, layouts and time for this card, such as h100-sxm. It requests nothing.",
        ),
    ] = None,
    full: Full = False,
    format_name: Format = "text",
    **options: Any,
) -> None:
    """Do what `run` does, in a batch job."""
    from trainmark.cli.jobs.status import describe_jobs
    from trainmark.launch import submission
    from trainmark.plan.estimates.card import planned_card
    from trainmark.plan.files import validation
    from trainmark.plan.files.site import JobOptions, Site, load_site
    from trainmark.plan.files.suite import load_suite
    from trainmark.plan.job_split import divide
    from trainmark.plan.options.layering import planned
    from trainmark.present.views.jobs import JOBS

    job_options = validation.from_options(
        JobOptions, {name: options[name] for name in JOB if options[name] not in (None, [], ())}
    )
    scheduler_name = validation.from_options(Site, given({"scheduler": scheduler})).scheduler
    plan_options = given({name: value for name, value in options.items() if name not in JOB})
    shared.check_resume(
        resume,
        retry_failed,
        trust,
        {**plan_options, "plan": plan, "out": out, "split": split, "dry_run": dry_run, "gpu": gpu},
    )
    if "hosts" in plan_options:
        raise UserError(
            "A job runs on the hosts that the scheduler gives it. Ask for hosts with --directive."
        )
    references = load_references(reference, junit)
    if reference and not (wait or dry_run):
        raise UserError("--reference needs --wait. Or check the run later, with `trainmark check`.")
    if resume:
        path = resume
        queued = _submit_again(resume, scheduler_name, job_options, plan_options, retry_failed, trust)
    else:
        with planned(plan_options, plan) as full_plan:
            run_plan = full_plan.model_copy(update={"hosts": []})  # a plan file's hosts are only for `run`
            site, suite = load_site(run_plan.site), load_suite(run_plan.suite)
            card = None if gpu is None else planned_card(gpu, run_plan, site.cards)
            job_plans = divide(run_plan, suite, site.job.model_copy(update=job_options.given()), split, card)
        scheduler_name = scheduler_name or site.scheduler or _installed_scheduler(dry_run and bool(card))
        out = out or (Path(run_plan.out) if run_plan.out else None)
        _warn_of_idle_nodes(job_plans)
        if dry_run:
            _preview(job_plans, scheduler_name, out, card, format_name)
            return
        _name_models_that_do_not_fit(job_plans)
        path, queued = submission.submit_all(out, suite, scheduler_name, job_plans, run_plan.ranks)
    if wait:
        _wait(path, queued, lambda report: report_and_check(report, references, junit, format_name, full))
    deliver(JOBS.render(describe_jobs(path), format_name))


def _installed_scheduler(is_only_planning: bool) -> str:
    """Return the scheduler of this machine. A plan for a card can also be made where there is none."""
    from trainmark.present.progress import PlainProgress
    from trainmark.schedulers import find_scheduler

    try:
        return find_scheduler()
    except UserError:
        if not is_only_planning:
            raise
    PlainProgress().say(
        "No supported scheduler was found, so the script is Slurm's. --scheduler changes that."
    )
    return "slurm"


def _warn_of_idle_nodes(job_plans: list["JobPlan"]) -> None:
    from trainmark.present.progress import PlainProgress

    for busy, nodes in {(job_plan.busy_nodes, job_plan.options.nodes or 1) for job_plan in job_plans}:
        if busy < nodes:
            PlainProgress().say(
                f"Warning: {nodes - busy} of the {nodes} nodes would be idle, since no case uses more than "
                f"{busy}. Give --nodes {busy}, more --ranks, or --each-host to test every node."
            )


def _name_models_that_do_not_fit(job_plans: list["JobPlan"]) -> None:
    """Warn of each, and raise UserError if a job would have nothing to run."""
    from trainmark.plan.llm.checks import require_one_that_fits, too_large
    from trainmark.present.progress import PlainProgress

    for job_plan in job_plans:
        require_one_that_fits(job_plan.cases)
    for sentence in dict.fromkeys(text for job_plan in job_plans for text in too_large(job_plan.cases)):
        PlainProgress().say(f"Warning: {sentence}")


def _submit_again(
    path: Path,
    scheduler: str | None,
    job_options: "JobOptions",
    where: dict[str, Any],
    retry: bool,
    trust: bool,
) -> list["Queued"]:
    """Submit a follow-up job for each run that is unfinished or, with `retry`, has not passed."""
    from trainmark.analysis.report import make_report
    from trainmark.launch import submission
    from trainmark.plan.files import validation
    from trainmark.plan.files.site import load_site
    from trainmark.plan.options.plan import Plan
    from trainmark.schedulers import find_scheduler
    from trainmark.store.group import open_runs

    overrides = validation.from_options(Plan, where)
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in overrides.given().items()]
    if retry:
        arguments.append("--retry-failed")
    folders, follow_ups = open_runs(path), []
    if len(job_options.partition) > 1 or (len(folders) > 1 and (job_options.partition or job_options.nodes)):
        raise UserError("A follow-up job continues one run in one partition. Resume each folder on its own.")
    for folder in folders:
        folder.require_own(trust)
        report, last = make_report(folder.read()), next(reversed(folder.submissions()), None)
        if last and submission.state_of(last).state in ("pending", "running"):
            raise UserError(f"Job {last.id} of {folder.path} has not ended. Wait for it, or cancel it.")
        site = load_site(overrides.site or folder.manifest().plan.site)
        job = (last.options if last else site.job).model_copy(update=job_options.given())
        if not (job.nodes and job.time):
            raise UserError(f"{folder.path} was not started by `submit`, so give --nodes and --time.")
        if not report.complete or (retry and not report.passed):
            follow_ups.append(
                (folder, scheduler or (last.scheduler if last else site.scheduler) or find_scheduler(), job)
            )
    return [submission.submit_one(folder, name, job, arguments) for folder, name, job in follow_ups]


def _preview(
    job_plans: list["JobPlan"], scheduler: str, out: Path | None, card: "Card | None", format_name: str
) -> None:
    from trainmark.launch.submission import job_log
    from trainmark.plan.estimates.expected import assumed_size
    from trainmark.plan.estimates.records import assumptions
    from trainmark.plan.job_split import FALLBACK_CARD
    from trainmark.present.views.jobs import PLANNED_JOBS, JobCase, PlannedJob, PlannedJobs
    from trainmark.schedulers import SCHEDULERS
    from trainmark.schedulers.script import job_script
    from trainmark.store.claims import DEFAULT_PARENT
    from trainmark.store.records import FORMAT

    path, jobs = (out or DEFAULT_PARENT / "DATE").expanduser().absolute(), []
    for job_plan in job_plans:
        job, folder = job_plan.options, path / job_plan.name if len(job_plans) > 1 else path
        node_hours = (job.nodes or 1) * job_plan.seconds / 3600
        devices = job.gpus_per_node or (1 if job_plan.plan.device == "cpu" else job_plan.plan.ranks_per_node)
        jobs.append(
            PlannedJob(
                partition=next(iter(job.partition), None),
                nodes=job.nodes or 1,
                time=str(job.time),
                trials=job_plan.trials,
                estimated_seconds=job_plan.seconds,
                device_hours=devices * node_hours if devices else None,
                node_hours=node_hours,
                script=job_script(SCHEDULERS[scheduler], job, folder, job_log(folder, 1), []),
                cases=[
                    JobCase(
                        case.workload,
                        job_plan.ranks_of(case),
                        {axis: value for axis, value in case.varied.items() if axis != "ranks"},
                        **vars(estimate),
                    )
                    for case, estimate in zip(job_plan.cases, job_plan.estimates, strict=True)
                ],
                idle_nodes=(job.nodes or 1) - job_plan.busy_nodes,
                gpu=assumptions(card, job.nodes or 1, devices) if card and devices else None,
            )
        )
    plan, has_large_model = job_plans[0].plan, any(case.architecture for case in job_plans[0].cases)
    fallback = FALLBACK_CARD if has_large_model and not card and plan.device != "cpu" else None
    deliver(PLANNED_JOBS.render(PlannedJobs(FORMAT, assumed_size(plan), jobs, fallback), format_name))


def _wait(path: Path, queued: list["Queued"], show: Callable[["Report"], bool]) -> None:
    from trainmark.cli.results.report import read_report
    from trainmark.launch import submission
    from trainmark.launch.signals import Stop, StoppedError
    from trainmark.present.progress import PlainProgress

    say, quoted = PlainProgress().say, shlex.quote(str(path))
    stop = Stop().listen()
    say(f"Submitted {', '.join(job.id for _, job in queued) or 'nothing'} for {path}")
    try:
        errors = submission.wait(queued, stop, say)
    except StoppedError as error:
        say(f"{error}, but the job continues. See `trainmark status {quoted}`, or end it with `cancel`.")
        raise typer.Exit(STOPPED) from error
    report = read_report(path)
    passed = bool(report.cases or not errors) and show(report)
    if errors:
        raise UserError(" ".join(dict.fromkeys(errors)))
    if not report.complete:
        say(f"The job ended before the run did. Continue with: trainmark submit --resume {quoted}")
    raise typer.Exit(0 if passed else NOT_OK if report.complete else STOPPED)
