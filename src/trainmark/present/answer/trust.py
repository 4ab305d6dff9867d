"""Says how far a run's figures can be trusted."""

from trainmark.analysis.report import Report
from trainmark.analysis.results import is_dropped
from trainmark.analysis.stats import MIN_ROUNDS
from trainmark.present.document import count

# The kinds of finding which show that something else than the case set its rate.
DISTURBANCES = {"other load": "other load", "throttled": "throttling", "few cores": "too few cores"}


def share_of(part: int, whole: int, noun: str) -> str:
    """Say how many of something, such as `3 of 19 cases`, `all 19 cases` or `the case`."""
    if part < whole:
        return f"{part:,} of {count(whole, noun)}"
    return f"the {noun}" if whole == 1 else f"both {noun}s" if whole == 2 else f"all {count(whole, noun)}"


def is_first_look(report: Report) -> bool:
    """Return whether some rate has no interval."""
    return any(case.rate and case.rate.low is None for case in report.cases)


def _without_interval(report: Report) -> str | None:
    rated = [case.rate for case in report.cases if case.rate]
    lacking = sum(rate.low is None for rate in rated)
    if not lacking:
        return None
    which = "" if lacking == len(rated) else f" for {share_of(lacking, len(rated), 'case')}"
    needs = f"{MIN_ROUNDS} logs of a case" if report.is_imported else f"{MIN_ROUNDS} rounds"
    return f"This is a first look, with no interval{which}: that needs {needs}."


def _disturbed(report: Report) -> str | None:
    found = [finding for finding in report.findings if finding.kind in DISTURBANCES]
    if not (cases := {case for finding in found for case in finding.cases}):
        return None
    causes = " or ".join(dict.fromkeys(DISTURBANCES[finding.kind] for finding in found))
    return f"{causes.capitalize()} disturbed {share_of(len(cases), len(report.cases), 'case')}."


def _unverified(report: Report) -> str | None:
    if not (cases := sum(case.is_unverified for case in report.cases)):
        return None
    which = share_of(cases, len(report.cases), "case").capitalize()
    is_cut_short = any(case.cut_short for case in report.cases)
    return (
        f"{which} {'is' if cases == 1 else 'are'} unverified: trainmark has only what a program printed."
        + " A log is cut short." * is_cut_short
    )


def _incomplete(report: Report) -> str | None:
    if report.complete or not report.has_begun:
        return None
    if report.lost_records:
        return f"This run is not complete, as it has lost records, such as {report.lost_records[0]}."
    done, planned = sum(len(case.rounds) for case in report.cases), len(report.cases) * (report.rounds or 0)
    if all(
        len(case.rounds) >= (report.rounds or 0) or is_dropped([result.status for result in case.rounds])
        for case in report.cases
    ):
        if report.fleet:
            left = "its trials have ended, but the hosts' arithmetic and links are not checked"
        else:
            left = "not all of its jobs have finished" if report.jobs else "some of its results are missing"
        return f"This run is not complete: {left}."
    return f"This run is not complete. Results use the {done:,} of {count(planned, 'trial')} finished so far."


def doubts(report: Report) -> list[str]:
    """Return a sentence for each reason not to rely on the run's rates as they stand."""
    return [
        doubt
        for find in (_incomplete, _without_interval, _disturbed, _unverified)
        if (doubt := find(report)) is not None
    ]


def assurance(report: Report) -> str | None:
    """Say what has been checked of the cases that have a rate."""
    if not (verified := sum(case.verified for case in report.cases)):
        return None
    return f"{share_of(verified, len(report.cases), 'case').capitalize()} passed verification."
