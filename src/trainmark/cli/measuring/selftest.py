"""The `selftest` command."""

from typing import Annotated, Any

import typer

from trainmark.cli import options as shared
from trainmark.cli.options import PLAN, WHERE, given, list_option, takes, value_option
from trainmark.cli.output import NOT_OK, Format, deliver
from trainmark.errors import UserError
from trainmark.plan.axes import AXES

_RUN_OPTIONS = ("suite", "size", "device", "copies", "ranks_per_node", "seconds", "steps", "timeout", "seed")
_OPTIONS = {
    "workloads": Annotated[
        str | None, typer.Argument(metavar="[WORKLOAD]", help="A name or a .py file. [default: resnet50]")
    ],
    "difference": list_option(
        "SHARE,...", "Slowdowns for which to estimate the rounds needed. [default: 3%,5%,10%,20%,30%]"
    ),
    "rounds": value_option("N", "Paired rounds; every nine make one comparison. [default: 27]"),
    **{name: value_option("VALUE", "As for `run`, with one value.") for name in AXES},
    "param": list_option("NAME=VALUE", "As for `run`, with one value of each name."),
    **{name: PLAN[name] for name in (*_RUN_OPTIONS, "no_interleave", "layers")},
    **WHERE,
}


@takes(_OPTIONS)
def selftest(
    out: shared.Out = None,
    resume: shared.Resume = None,
    trust: shared.Trust = False,
    format_name: Format = "text",
    **options: Any,
) -> None:
    """Compare a case with itself, to learn this machine's noise and the rounds that a difference needs."""
    from trainmark.launch.signals import Stop

    stop = Stop().listen()

    from trainmark.analysis.selftest import self_test
    from trainmark.cli.measuring.execution import begin, execute_run, reopen
    from trainmark.plan.files import validation
    from trainmark.plan.presets import Question, twin_plan
    from trainmark.present.views.selftest import SELF_TEST

    options = given(options)
    question = validation.from_options(Question, given({"difference": options.pop("difference", None)}))
    shared.check_resume(resume, False, trust, {**options, "out": out})
    folder, cluster = reopen(resume, options, trust) if resume else begin(twin_plan(options), out)
    if not folder.manifest().plan.twins:
        raise UserError(f"{resume} is not a self-test. Continue it with `trainmark run --resume`.")
    with execute_run(folder, cluster, stop, is_new=not resume) as report:
        result = self_test(report, question.difference)
        deliver(SELF_TEST.render(result, format_name))
    raise typer.Exit(0 if result.passed else NOT_OK)
