"""What a run's page shows at this moment: its progress, and its report under a true headline."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from trainmark.analysis.report import make_report
from trainmark.present.document import Verbatim, duration, plain
from trainmark.present.html import render
from trainmark.present.html.blocks import Page, Part
from trainmark.present.html.run import page_of
from trainmark.store import invocations
from trainmark.store.artifacts.live import Live
from trainmark.store.records import Invocation
from trainmark.web import live
from trainmark.web.form import Form
from trainmark.web.run_index import RunIndex, explain
from trainmark.web.run_launcher import RunLauncher
from trainmark.web.run_status import Halt, Tally, driver_of, has_had_driver, silence

_SLOW_STOP_SECONDS = 30


@dataclass(frozen=True)
class PageState:
    """The answer to a page's poll. `live`, `report` and `rates` are HTML."""

    version: str
    running: bool
    stoppable: bool
    sentence: str
    done: int
    total: int
    live: str
    report: str | None  # these two are None if the page has this version already
    rates: str | None


def _halted(page: Page, halt: Halt) -> Page:
    """Put the end of an unfinished run first. A bad result stays next to it."""
    parts: list[Part] = [halt.cause, *([Verbatim(halt.log)] if halt.log else [])]
    if halt.resume:
        parts += ["To continue it, with the trials that it has finished:", Verbatim(halt.resume)]
    page = dataclasses.replace(page, parts=[*parts, *page.parts])
    if not halt.headline:
        return page
    if page.tone == "bad":
        return dataclasses.replace(page, answer=f"{halt.headline}. {page.answer}")
    return dataclasses.replace(page, answer=halt.headline, tone=halt.tone)


def _stopping_sentence(driver: Invocation | None, seconds: float | None) -> str:
    if not (driver and seconds and seconds > _SLOW_STOP_SECONDS):
        return "Stopping. The finished trials are kept."
    return (
        f"Stopping, but its driver is still at work after {duration(seconds)}. "
        f"It is process {driver.pid} on {driver.host}."
    )


class RunView:
    """Builds the state of a run's page."""

    def __init__(self, run_index: RunIndex, launcher: RunLauncher, form: Form | None) -> None:
        self._run_index, self._launcher, self._form = run_index, launcher, form

    def _page(self, name: str, path: Path, is_running: bool, is_stopping: bool) -> tuple[Page, list[Part]]:
        """Return the run's page and its rates so far."""
        title = f"Run {name}"
        try:
            report = make_report(run := self._run_index.read(path))
            empty = Page(title, "Starting" if is_running else "This run has not begun", "warn")
            page = page_of(report, path) if report.has_begun else empty
            if report.complete or is_running:
                if is_stopping and not report.complete:
                    page = dataclasses.replace(page, answer=f"Stopping {Tally.of(run).when}")
                return page, live.rates_so_far(report) if is_running else []
            return _halted(page, self._run_index.halts.explain(path, Tally.of(run))), []
        except Exception as error:
            return Page(title, "This run cannot be read", "bad", explain(error)), []

    def _without_folder(self, name: str, seen: str) -> PageState:
        """Return the state of a process of this server whose run has no folder."""
        title, is_running = f"Run {name}", self._launcher.is_running(name)
        is_stopping = self._launcher.was_signalled(name)
        if is_running:
            page = Page(title, "Stopping" if is_stopping else "Starting", "warn")
        elif self._form and (cause := self._launcher.why_no_folder(name)):
            page = Page(title, "It did not start", "bad", self._form.reworded(cause))
        else:
            self._run_index.require(name)
            return self.state(name, seen)
        body = None if page.answer == seen else render.render_body(page)
        return PageState(
            page.answer, is_running, is_running and not is_stopping, page.answer, 0, 0, "", body, ""
        )

    def state(self, name: str, seen: str) -> PageState:
        """Return a run's progress, with its report only if that differs from the version `seen`."""
        if not (path := self._run_index.find(name)):
            return self._without_folder(name, seen)
        self._launcher.note_folder(name)
        driver, is_child = driver_of(path), self._launcher.is_running(name)
        is_running = bool(driver) or (is_child and not has_had_driver(path))
        stop_seconds = invocations.stop_requested_seconds(path, driver) if driver else None
        is_stopping = is_running and (stop_seconds is not None or self._launcher.was_signalled(name))
        job = None if is_running else self._run_index.halts.job_state(path)
        # The count is read first, so that every trial in it is in the report too.
        now = self._run_index.live(path) if driver else Live()
        version = plain(f"{self._run_index.version(path)}-{is_running}-{is_stopping}-{job and job.detail}")
        report = rates = None
        if version != seen:
            page, parts = self._page(name, path, is_running, is_stopping)
            report, rates = render.render_body(page), render.render_parts(parts)
        sentence = _stopping_sentence(driver, stop_seconds) if is_stopping else live.sentence(now, driver)
        may_stop = bool(self._form) and (invocations.is_own(path, driver) if driver else is_running)
        return PageState(
            version=version,
            running=is_running,
            stoppable=may_stop and not is_stopping,
            sentence=plain((driver and silence(path, driver)) or sentence),
            done=now.done,
            total=now.total,
            live=render.render_parts(live.live_parts(path, now)),
            report=report,
            rates=rates,
        )
