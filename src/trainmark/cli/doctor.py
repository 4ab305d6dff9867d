import typer

from trainmark.cli.output import NOT_OK, Format, deliver


def doctor(format_name: Format = "text") -> None:
    """Show this machine, its software, and what would go wrong."""
    from trainmark.launch.workshop import temporary_workshop
    from trainmark.present.doctor import EXAMINATION, Examination
    from trainmark.store.records import FORMAT
    from trainmark.system.problems import find_problems

    with temporary_workshop() as workshop:
        platform = workshop.probe()
    problems = find_problems(platform)
    deliver(EXAMINATION.render(Examination(FORMAT, platform, problems), format_name))
    raise typer.Exit(NOT_OK if any(problem.severity == "error" for problem in problems) else 0)
