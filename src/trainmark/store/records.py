"""The records of a run folder, and how they are written and read."""

import contextlib
import functools
import gc
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pydantic_core
from pydantic import TypeAdapter

from trainmark.plan.cases import Case, Scoring
from trainmark.plan.files.cards import Datasheet
from trainmark.plan.files.site import JobOptions
from trainmark.plan.files.suite import Suite
from trainmark.plan.options.plan import Plan, Timing
from trainmark.store import atomic_io
from trainmark.store.artifacts.observations import Observation
from trainmark.store.fabric_records import Fabric
from trainmark.store.health_records import HealthRecord
from trainmark.store.summaries import Summaries
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Distances, Execution, Imports, Load, Measurement, RankInfo, Source
from trainmark.worker.status import Origin

FORMAT = 1  # of all JSON output, and of a run folder that has a folder for each trial
BUNDLED_FORMAT = 2  # of a run folder whose finished trials move into bundles

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """The plan resolved for the hardware on which the run began: its device, size, data and cases."""

    size: str
    device: str
    device_model: str
    timing: Timing
    stacks: dict[str, Platform]  # each stack that worked, as its first host showed it
    sources: dict[str, Source]  # by the name that the user gave
    cases: list[Case]
    scorings: list[Scoring]

    def __post_init__(self) -> None:
        if any((case.origin == Origin.IMPORTED) != self.is_imported for case in self.cases):
            raise ValueError("a run has stacks unless all of its cases were imported")

    @property
    def platform(self) -> Platform | None:
        """The platform of the first stack, or None for an imported run."""
        return next(iter(self.stacks.values()), None)

    @property
    def is_imported(self) -> bool:
        return not self.stacks


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json: what was asked for, and what it was resolved to."""

    format: int
    trainmark: str
    created: str
    plan: Plan
    suite: Suite
    digests: dict[str, str] = field(default_factory=dict)  # of the plan, the suite and the worker
    setup: Setup | None = None  # None until the machine has been probed

    @property
    def has_bundles(self) -> bool:
        return self.format == BUNDLED_FORMAT


@dataclass(frozen=True)
class Invocation:
    """One driver's work on a run. Resuming begins another. Stored files call it a leg."""

    number: int
    started: str
    host: str
    pid: int
    pid_started: float
    environment: dict[str, str] = field(default_factory=dict)
    allocation: str | None = None
    hosts: list[str] = field(default_factory=list)
    error: str | None = None  # why it refused to run
    ended: str | None = None
    records: list[str] = field(default_factory=list)  # the folders in which it has written a numbered record
    found_lost: list[str] = field(default_factory=list)  # the lost records whose checks it has repeated
    launch_notes: list[str] = field(default_factory=list)  # how starting the agents may have affected rates
    # On Linux: the boot and namespace in which `pid` counts, and the ticks from boot to the process's start.
    pid_namespace: str | None = None
    pid_start_ticks: int | None = None


@dataclass(frozen=True)
class InventoryRecord:
    """Every stack on every host, by stack and then by host."""

    platforms: dict[str, dict[str, Platform]] = field(default_factory=dict)
    unusable: dict[str, dict[str, str]] = field(default_factory=dict)
    cards: dict[str, Datasheet] = field(default_factory=dict)  # that the site file adds or overrides


@dataclass(frozen=True)
class Fingerprint:
    """The results of a fixed computation on each device of a host, to compare their arithmetic."""

    stack: str
    host: str
    by_device: dict[str, str]
    error: str | None = None


@dataclass(frozen=True)
class Link:
    """The all-reduce bandwidth between two hosts, or why it could not be measured."""

    hosts: list[str]
    bytes_per_second: float | None
    error: str | None = None


@dataclass(frozen=True)
class Checks:
    """What --each-host tests beyond speed."""

    fingerprints: list[Fingerprint]
    links: list[Link]
    fabric: Fabric | None = None  # of a suite that accepts a cluster


@dataclass(frozen=True)
class ParityEvidence:
    """The numerical comparison of one workload in one framework with PyTorch."""

    workload: str
    framework: str
    stack: str
    data: str
    size: str
    batch: int
    reference: Distances | None
    distances: Distances | None
    error: str | None = None  # why it could not be measured
    params: str = ""


@dataclass(frozen=True)
class Parities:
    """The parity evidence that one invocation measured."""

    evidence: list[ParityEvidence]


@dataclass(frozen=True)
class FirstResult:
    """A case's result before --retry-failed ran it again."""

    case: str
    status: str
    reason: str | None
    rate: float | None


@dataclass(frozen=True)
class Attempt:
    """The results that --retry-failed set aside."""

    leg: int
    cases: list[FirstResult]
    hosts: dict[str, list[str]]  # the faults of each host that was tested again


@dataclass(frozen=True)
class Submission:
    """A batch job that was submitted for a run."""

    number: int
    scheduler: str
    id: str
    submitted: str
    options: JobOptions


@dataclass(frozen=True)
class RunGroup:
    """Runs that were submitted together, as one job each, in folders beside this record."""

    format: int
    runs: dict[str, str | None]  # each folder's partition
    ranks: list[int]


@dataclass(frozen=True)
class TrialOutcome:
    """How a trial ended, and the conditions under which it ran. It is stored as ending.json."""

    status: str
    reason: str | None
    leg: int
    started: str
    seconds: float
    loads: dict[str, Load] = field(default_factory=dict)  # by host
    transports: list[str] = field(default_factory=list)
    stack: str | None = None
    usable_cores: dict[str, int] = field(default_factory=dict)  # of the whole job, by host
    whole_window_reason: str | None = None  # why it did not take turns with the cases it is compared with
    suspensions: list[float] = field(default_factory=list)  # the seconds that spoilt each earlier try


@dataclass(frozen=True, slots=True)
class TrialOutline:
    """The few facts of a trial that a whole run is judged by. They are known without unpacking it."""

    round: int
    leg: int
    status: str
    started: str
    seconds: float
    stack: str | None
    imports: list[Imports]


@dataclass(frozen=True)
class Trial:
    """One round of one case, with its outcome and its results."""

    round: int
    ending: TrialOutcome
    measurements: list[Measurement]  # one a process, if it ran to its end
    folder: str  # relative to the run's
    executions: list[Execution] = field(default_factory=list)  # instead, of an external command
    observation: Observation | None = None  # of a command's output, or of an imported log
    bundle: str | None = None  # the file that holds its folder, relative to the run's folder

    @property
    def imports(self) -> list[Imports]:
        """The code that its processes imported, without the records that repeat the one before."""
        found = (measurement.imports for measurement in self.measurements if measurement.imports)
        return [imports for imports, _ in itertools.groupby(found)]

    @property
    def outline(self) -> TrialOutline:
        end = self.ending
        return TrialOutline(
            self.round, end.leg, end.status, end.started, end.seconds, end.stack, self.imports
        )

    @property
    def members(self) -> list[RankInfo]:
        """The host and device of each process that returned a result."""
        return [
            *(result.member for result in self.measurements),
            *(result.member for result in self.executions),
        ]


class LazyTrials(Mapping[str, list[Trial]]):
    """Each case's trials, unpacked whenever they are asked for. A fleet's do not fit in memory."""

    def __init__(
        self, outlines: Mapping[str, list[TrialOutline]], load: Callable[[str], list[Trial]]
    ) -> None:
        self.outlines, self._load = outlines, load

    def __getitem__(self, case: str) -> list[Trial]:
        return self._load(case) if self.outlines[case] else []

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)


def outlines_of(trials: Mapping[str, list[Trial]]) -> Mapping[str, list[TrialOutline]]:
    """Return the outlines of each case's trials, without unpacking any."""
    if isinstance(trials, LazyTrials):
        return trials.outlines
    return {case: [trial.outline for trial in case_trials] for case, case_trials in trials.items()}


@dataclass(frozen=True)
class Run:
    """All that was read from a run folder."""

    path: str
    manifest: Manifest
    legs: list[Invocation]
    trials: Mapping[str, list[Trial]]  # by case id, in order of rounds
    damaged_trials: list[str] = field(default_factory=list)  # their folders; they count as never run
    surveys: list[InventoryRecord] = field(default_factory=list)  # these three are in order of legs
    checks: list[Checks] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    parities: list[ParityEvidence] = field(default_factory=list)
    damaged_records: list[str] = field(default_factory=list)  # the files, of legs, surveys and the like
    checks_due: bool = False  # with --each-host: undamaged, current checks do not cover every host
    missing_records: list[str] = field(default_factory=list)  # files that other records show to have existed
    unrepaired_records: list[str] = field(default_factory=list)  # damaged or missing since the last start
    health: list[HealthRecord] = field(default_factory=list)  # in order of legs
    summaries: Summaries | None = None  # of these very trials, cases and records. Drop them if any changes
    unpacked: object = field(default=None, compare=False)  # keeps the files of an archive for `trials`

    @property
    def outlines(self) -> Mapping[str, list[TrialOutline]]:
        """The outlines of `trials`. Use them for whatever looks at every case of a fleet."""
        return outlines_of(self.trials)

    @property
    def platforms(self) -> dict[str, dict[str, Platform]]:
        """The latest platform of each stack and host."""
        latest: dict[str, dict[str, Platform]] = {}
        for survey in self.surveys:
            for stack, platforms in survey.platforms.items():
                latest.setdefault(stack, {}).update(platforms)
        return latest

    @property
    def site_cards(self) -> dict[str, Datasheet]:
        """The datasheets that the site file gave at the last start."""
        return self.surveys[-1].cards if self.surveys else {}


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def parse(kind: type[T], value: Any) -> T:
    """Convert decoded JSON to a record of this type. Raise ValueError if it does not fit."""
    record: T = _adapter(kind).validate_python(value)
    return record


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the collector of cycles. Records have none, and it would search millions of them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_json(text: bytes) -> Any:
    """Decode JSON. Raise ValueError if it is damaged."""
    with contextlib.suppress(ValueError):  # this faster parser refuses a lone surrogate, which Python writes
        return pydantic_core.from_json(text)
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def decode(kind: type[T], text: bytes) -> T:
    """Convert JSON to a record of this type. Raise ValueError if it is damaged or does not fit."""
    with contextlib.suppress(ValueError):  # in one pass, which is twice as fast
        record: T = _adapter(kind).validate_json(text)
        return record
    return parse(kind, load_json(text))


def encode(record: Any) -> bytes:
    """Return a record as JSON."""
    return json.dumps(_adapter(type(record)).dump_python(record), indent=1).encode() + b"\n"


def write(path: Path, record: Any) -> None:
    """Write a record as JSON, atomically."""
    atomic_io.write_whole(path, encode(record))


def read(kind: type[T], path: Path) -> T:
    """Read a record from a JSON file. Raise ValueError if the file is damaged."""
    return decode(kind, path.read_bytes())


def numbered_path(folder: Path, number: int) -> Path:
    return folder / f"{number:03}.json"


def numbered_paths(folder: Path) -> dict[int, Path]:
    """Return the paths of a folder's numbered records, in order of number."""
    return dict(sorted((int(path.stem), path) for path in folder.glob("*.json") if path.stem.isdecimal()))


def write_numbered(folder: Path, number: int, record: Any) -> None:
    folder.mkdir(exist_ok=True)
    write(numbered_path(folder, number), record)


def read_numbered(kind: type[T], folder: Path) -> dict[int, T | None]:
    """Return a folder's numbered records in order, with None for each damaged one."""
    found: dict[int, T | None] = {}
    for number, path in numbered_paths(folder).items():
        try:
            found[number] = read(kind, path)
        except (OSError, ValueError):
            found[number] = None
    return found
