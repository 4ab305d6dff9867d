"""The runs under a folder, read again only when they have changed."""

import contextlib
import dataclasses
import functools
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from trainmark.analysis.overview import make_overview
from trainmark.analysis.regression.history import RunSamples, sample_run
from trainmark.errors import UserError
from trainmark.present.document import names
from trainmark.present.sections.headline import headline
from trainmark.store import invocations
from trainmark.store.artifacts.excerpts import is_file_in
from trainmark.store.artifacts.live import Live, read_live
from trainmark.store.folder import RunFolder, find_runs
from trainmark.store.layout import BUNDLES, INSPECTIONS, LIVE_FILE
from trainmark.store.many_runs import read_in_processes
from trainmark.store.records import Invocation, Manifest, Run
from trainmark.store.skimming import skim
from trainmark.web.run_status import (
    COMPLETE,
    DAMAGED,
    NEWER_FORMAT,
    RUNNING,
    STOPPED,
    STOPPING,
    Halt,
    Halts,
    Tally,
    driver_of,
)
from trainmark.worker.protocol import ACCELERATORS


class NotFoundError(UserError):
    """A run or a file does not exist. The response has status 404."""


@dataclass(frozen=True)
class Entry:
    """A row in the list of runs."""

    name: str  # relative to the folder
    state: str
    answer: str  # the report's headline, and its tone
    tone: str
    created: str = ""
    what: str = ""
    samples: RunSamples | None = None  # for the history
    keywords: tuple[str, ...] = ()  # its suite, workloads and device, for the filter
    tally: Tally | None = None  # if it is unfinished
    halt: Halt | None = None  # if no driver works on it either

    @property
    def has_results(self) -> bool:
        return bool(self.what)


def _keywords(manifest: Manifest) -> tuple[str, ...]:
    plan, setup = manifest.plan, manifest.setup
    planned = [name for name in plan.workloads or manifest.suite.workloads if name not in plan.skip]
    workloads = [case.workload for case in setup.cases] if setup else map(os.path.basename, planned)
    is_suite = not (plan.workloads or (setup and setup.is_imported))
    device = setup.device if setup else plan.device
    words = [*workloads, manifest.suite.name * is_suite, setup.device_model if setup else ""]
    words += [device, "gpu"] if device in ACCELERATORS else [device] * (device == "cpu")
    return tuple(dict.fromkeys(filter(None, words)))


def explain(error: Exception) -> str:
    """Return a message that says why a run cannot be read or shown."""
    return str(error) if isinstance(error, UserError) else f"Its files are inconsistent ({error!r:.200})."


class RunIndex:
    """Finds and reads the runs under a folder, and caches their rows in the list."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._cache: dict[tuple[Path, str], Entry] = {}  # by folder and version
        self._reading = threading.Lock()
        self.halts = Halts()

    def find(self, name: str) -> Path | None:
        """Return the folder of the run with this name, or None if there is no such run under the root."""
        with contextlib.suppress(OSError, ValueError):
            path = Path(os.path.realpath(self.root / name))
            if path.is_relative_to(self.root) and os.path.lexists(path / "manifest.json"):
                return path
        return None

    def require(self, name: str) -> Path:
        """Return the folder of the run with this name, or raise NotFoundError."""
        if path := self.find(name):
            return path
        raise NotFoundError("There is no such run in this folder. It may have been moved.")

    def read(self, path: Path) -> Run:
        return RunFolder.open(path).read()

    def live(self, path: Path) -> Live:
        """Return the progress that the run's driver last wrote."""
        return read_live(path) if is_file_in(path, path / LIVE_FILE) else Live()

    def drivers(self) -> dict[str, Invocation]:
        """Return the driver of each run that has one at work, by the run's name."""
        found = {str(run.path.relative_to(self.root)): driver_of(run.path) for run in find_runs(self.root)}
        return {name: driver for name, driver in found.items() if driver}

    def version(self, path: Path) -> str:
        """Return a key that changes when a trial ends, a driver starts or stops, or a model is inspected."""
        times = []
        # While a driver works, its own count is enough. Otherwise the folder may be arriving by a copy.
        is_running = bool(driver_of(path))
        trials = [] if is_running else path.glob("trials/*")
        names = ("manifest.json", INSPECTIONS, BUNDLES, "legs", "jobs")
        for watched in (*(path / name for name in names), *trials):
            with contextlib.suppress(OSError):
                times.append(watched.lstat().st_ctime_ns)
        return f"{max(times, default=0)}-{self.live(path).done}-{is_running}"

    def read_entry(self, path: Path) -> Entry:
        name = str(path.relative_to(self.root))
        try:
            run = skim(RunFolder.open(path))
            report = make_overview(run)
            (answer, tone), samples = headline(report), sample_run(run, report)
            tally = None if report.complete else Tally.of(run)
        except Exception as error:  # whatever an edited folder makes the analysis raise
            state = NEWER_FORMAT if "from a newer trainmark" in str(error) else DAMAGED
            return Entry(name, state, explain(error), "bad")
        state = DAMAGED if run.damaged_trials else COMPLETE if report.complete else STOPPED
        workloads = list(dict.fromkeys(case.workload for case in report.cases))
        ran = names(workloads) if run.manifest.plan.workloads or report.is_imported else report.suite.name
        what = f"{ran} on {report.device_model}{f' ({report.device})' if report.device else ''}"
        keywords = _keywords(run.manifest)
        return Entry(
            name, state, answer, tone, report.created, what * bool(workloads), samples, keywords, tally
        )

    def _with_status(self, path: Path, entry: Entry) -> Entry:
        """Add what can change while a run's results stay the same."""
        if entry.samples and (driver := driver_of(path)):
            is_stopping = invocations.stop_requested_seconds(path, driver) is not None
            return dataclasses.replace(entry, state=STOPPING if is_stopping else RUNNING, halt=None)
        if entry.tally:
            halt = self.halts.explain(path, entry.tally)
            return entry if halt == entry.halt else dataclasses.replace(entry, state=halt.state, halt=halt)
        return entry

    def _versions(self) -> dict[Path, str]:
        return {run.path: self.version(run.path) for run in find_runs(self.root)}

    def read_ahead(self) -> None:
        """Read a folder of many runs in several processes. Call it before the server has threads."""
        versions = self._versions()
        read = read_in_processes(functools.partial(_read_entry, self.root), list(versions))
        self._cache = {(path, versions[path]): entry for path, entry in read.items()}

    def entries(self) -> list[Entry]:
        """Return a row for each run, the newest first."""
        with self._reading:
            self._cache = cache = {
                key: self._with_status(key[0], self._cache.get(key) or self.read_entry(key[0]))
                for key in self._versions().items()
            }
        return sorted(cache.values(), key=lambda entry: (entry.created, entry.name), reverse=True)


def _read_entry(root: Path, path: Path) -> Entry:
    return RunIndex(root).read_entry(path)
