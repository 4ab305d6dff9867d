"""The runs under a folder, read again only when they have changed."""

import contextlib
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
from trainmark.store.records import Run
from trainmark.store.skimming import skim


@dataclass(frozen=True)
class Entry:
    """A row in the list of runs."""

    name: str  # relative to the folder
    state: str
    answer: str
    tone: str
    created: str = ""
    what: str = ""
    samples: RunSamples | None = None  # for the history

    @property
    def has_results(self) -> bool:
        return bool(self.what)


def explain(error: Exception) -> str:
    """Return a message that says why a run cannot be read or shown."""
    return str(error) if isinstance(error, UserError) else f"Its files are inconsistent ({error!r:.200})."


class RunIndex:
    """Finds and reads the runs under a folder, and caches their rows in the list."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._cache: dict[tuple[Path, str], Entry] = {}  # by folder and version
        self._reading = threading.Lock()

    def find(self, name: str) -> Path | None:
        """Return the folder of the run with this name, or None if there is no such run under the root."""
        with contextlib.suppress(OSError, ValueError):
            path = Path(os.path.realpath(self.root / name))
            if path.is_relative_to(self.root) and os.path.lexists(path / "manifest.json"):
                return path
        return None

    def read(self, path: Path) -> Run:
        return RunFolder.open(path).read()

    def live(self, path: Path) -> Live:
        """Return the progress that the run's driver last wrote."""
        return read_live(path) if is_file_in(path, path / LIVE_FILE) else Live()

    def is_running(self, path: Path) -> bool:
        with contextlib.suppress(OSError, OverflowError, ValueError):
            if all(is_file_in(path, file) for file in path.glob("legs/*")):
                return any(
                    invocations.is_alive(path, invocation) for invocation in invocations.read_legs(path)
                )
        return False

    def version(self, path: Path) -> str:
        """Return a key that changes when a trial ends, a driver starts or stops, or a model is inspected."""
        times = []
        # While a driver works, its own count is enough. Otherwise the folder may be arriving by a copy.
        is_running = self.is_running(path)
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
        except Exception as error:  # whatever an edited folder makes the analysis raise
            return Entry(
                name,
                "newer format" if "from a newer trainmark" in str(error) else "damaged",
                explain(error),
                "bad",
            )
        unfinished = (
            "stopped" if report.has_begun else "queued" if RunFolder(path).was_submitted else "not begun"
        )
        state = (
            "running"
            if self.is_running(path)
            else "damaged"
            if run.damaged_trials
            else "complete"
            if report.complete
            else unfinished
        )
        workloads = list(dict.fromkeys(case.workload for case in report.cases))
        ran = names(workloads) if run.manifest.plan.workloads or report.is_imported else report.suite.name
        what = f"{ran} on {report.device_model}"
        return Entry(name, state, answer, tone, report.created, what if workloads else "", samples)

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
                key: self._cache.get(key) or self.read_entry(key[0]) for key in self._versions().items()
            }
        return sorted(cache.values(), key=lambda entry: (entry.created, entry.name), reverse=True)


def _read_entry(root: Path, path: Path) -> Entry:
    return RunIndex(root).read_entry(path)
