"""A run's report as an HTML page."""

import dataclasses
import os
from pathlib import Path

from trainmark.analysis.regression.references import Verdict
from trainmark.analysis.report import Report
from trainmark.present.answer.trust import doubts
from trainmark.present.document import Heading, Items
from trainmark.present.html import charts
from trainmark.present.html.blocks import Page, Part, titled
from trainmark.present.sections import SECTIONS
from trainmark.present.sections.headline import about, headline, key_findings, tone_of
from trainmark.present.tidying import short_names, tidied
from trainmark.present.views.checks import VERDICT
from trainmark.store.artifacts.excerpts import read_excerpts
from trainmark.worker.status import Status

_NOT_BEGUN = "It is queued, is checking its hosts, or was stopped before any trial."


def page_of(report: Report, folder: Path) -> Page:
    """Build the page of a run. Logs and pictures are read from the folder, where the run's files are now."""
    failures = (
        (case.id, case.log, case.reason or "")
        for case in report.cases
        if case.log and case.status != Status.UNSUPPORTED
    )
    excerpts = read_excerpts(folder, failures)
    findings = key_findings(report)
    parts: list[Part] = [Items(findings)] if findings else []
    for section in SECTIONS:
        parts += section.for_page(report, excerpts)
    description = about(report) if report.has_begun else _NOT_BEGUN
    title = f"Run {os.path.basename(report.run)}"
    return Page(
        title,
        headline(report)[0],
        tone_of(report),
        description,
        [*tidied(parts, short_names(report))],
        doubts(report),
    )


def checked_page(report: Report, verdict: Verdict) -> Page:
    """Build the page of a run, with its check against the references as the first section."""
    page = page_of(report, Path(report.run))
    first = next((n for n, part in enumerate(page.parts) if isinstance(part, Heading)), len(page.parts))
    check = titled("Against the references", [charts.against_references(verdict), *VERDICT.document(verdict)])
    page = dataclasses.replace(page, parts=[*page.parts[:first], *check, *page.parts[first:]])
    if verdict.passed:
        return page
    return dataclasses.replace(page, answer="The run does not meet its references", tone="bad")
