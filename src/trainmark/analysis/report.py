"""The report of a run. Its fields are those of `report --format json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trainmark.analysis import packages
from trainmark.analysis.acceptance.expectations import low_findings, with_expectations
from trainmark.analysis.acceptance.node_health import FleetVerdict, judge_fleet
from trainmark.analysis.acceptance.verdict import PASS, Acceptance, judge_acceptance
from trainmark.analysis.bulky import NOT_IN_JSON
from trainmark.analysis.case_summaries import summarise_cases
from trainmark.analysis.compare import paired
from trainmark.analysis.compare.paired import Comparison, compare_cases
from trainmark.analysis.compare.scaling import Scaling, find_scaling
from trainmark.analysis.diagnosis import findings
from trainmark.analysis.diagnosis.tensor_cores import fp32_note
from trainmark.analysis.finding import Finding
from trainmark.analysis.local_modules import with_edits_invalid
from trainmark.analysis.parity import Parity, judge
from trainmark.analysis.results import CaseResult, is_dropped
from trainmark.analysis.score import Score, ScoreEntry, score_entry
from trainmark.plan.digests import digest
from trainmark.store.records import FORMAT, Attempt, Invocation, Run, Setup, without_collecting
from trainmark.system import differences
from trainmark.system.problems import Problem, find_problems
from trainmark.worker.facts import Platform
from trainmark.worker.status import Origin, Status


@dataclass(frozen=True)
class DataUse:
    """A data set and the workloads that read it."""

    name: str
    kind: str
    format: str
    items: int
    classes: int | None
    digest: str
    workloads: list[str]


@dataclass(frozen=True)
class SuiteName:
    name: str
    version: str


@dataclass(frozen=True)
class StackSummary:
    """A software stack's versions, and how it differs from the first stack."""

    stack: str
    versions: dict[str, str | None]
    differences: list[differences.Difference]  # from the first


@dataclass(frozen=True)
class JobSummary:
    """The machine and the software of one job, in the report of several."""

    job: str  # the name of its folder
    platform: Platform | None
    stacks: list[StackSummary]
    problems: list[Problem]


@dataclass(frozen=True)
class Report:
    """Everything that is reported about a run, in any output format."""

    format: int
    complete: bool
    run: str
    created: str
    trainmark: str
    suite: SuiteName
    size: str | None = None
    device: str | None = None
    device_model: str | None = None
    rounds: int | None = None
    score: Score | None = None
    partial_score: Score | None = None
    scores: list[ScoreEntry] = field(default_factory=list)
    cases: list[CaseResult] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    scaling: list[Scaling] = field(default_factory=list)
    parity: list[Parity] = field(default_factory=list)
    stacks: list[StackSummary] = field(default_factory=list)
    fleet: FleetVerdict | None = None
    earlier_attempts: list[Attempt] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    legs: list[Invocation] = field(default_factory=list)
    data: list[DataUse] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    platform: Platform | None = None
    problems: list[Problem] = field(default_factory=list)
    lost_records: list[str] = field(
        default_factory=list
    )  # the missing or damaged files that make it incomplete
    jobs: list[JobSummary] = field(default_factory=list)  # only in the report of several jobs
    acceptance: Acceptance | None = None  # of a suite that accepts a cluster
    # The user named the workloads, and so did not ask about the suite.
    names_workloads: bool = field(default=False, metadata={NOT_IN_JSON: True})

    @property
    def has_begun(self) -> bool:
        return bool(self.cases)

    @property
    def is_imported(self) -> bool:
        return any(case.origin == Origin.IMPORTED for case in self.cases)

    @property
    def passed(self) -> bool:
        """Whether the run is complete, with no failed case, host, parity check or accuracy target."""
        if self.acceptance:
            return self.acceptance.verdict == PASS
        healthy = not (self.fleet and self.fleet.bad_hosts)
        has_parity = all(comparison.parity in (None, "passed") for comparison in self.comparisons)
        reached_target = not any(case.accuracy and case.accuracy.missed_by for case in self.cases)
        return (
            self.complete
            and healthy
            and has_parity
            and reached_target
            and all(case.status == Status.OK for case in self.cases)
        )


def is_complete(run: Run) -> bool:
    """Return whether the run has no trials or checks left to do, and lacks no record."""
    setup = run.manifest.setup
    if setup is None or run.checks_due or run.unrepaired_records:
        return False
    if setup.is_imported:
        return not run.damaged_trials and all(run.outlines.values())
    return all(
        len(trials) == setup.timing.rounds or is_dropped([trial.status for trial in trials])
        for trials in run.outlines.values()
    )


def _data_uses(setup: Setup) -> list[DataUse]:
    return [
        DataUse(
            name,
            source.kind,
            source.format,
            source.items,
            source.classes if source.kind == "images" else None,
            source.digest,
            list(dict.fromkeys(case.workload for case in setup.cases if case.axes.data == name)),
        )
        for name, source in setup.sources.items()
    ]


def _stacks(run: Run, setup: Setup) -> list[StackSummary]:
    imported = {name: packages.imported(run, name) for name in setup.stacks}
    anywhere = {package for versions in imported.values() for package in versions}
    features = {
        name: {
            "interpreter": platform.software.executable,
            **differences.features(platform, imported[name], anywhere),
        }
        for name, platform in setup.stacks.items()
    }
    summaries = []
    for name, platform in setup.stacks.items():
        versions = differences.versions(platform.software)
        versions.update(
            {package: imported[name][package] for package in imported[name] if package not in versions}
        )
        changes = differences.between(next(iter(features.values())), features[name])
        summaries.append(StackSummary(name, versions, changes))
    return summaries


def _scores(run: Run, setup: Setup, results: Mapping[str, CaseResult]) -> list[ScoreEntry]:
    cases, platforms, entries = {case.id: case for case in setup.cases}, run.platforms, []
    suite_weight = sum(workload.weight for workload in run.manifest.suite.workloads.values())
    for scoring in setup.scorings:
        entry = score_entry(scoring, run.manifest.suite, cases, results)
        scored = [results[name] for name in scoring.cases if results[name].status == Status.OK]
        is_most_of_suite = 2 * sum(result.weight for result in scored) > suite_weight
        if setup.device == "cuda" and setup.platform and is_most_of_suite:
            hosts = platforms.get(scored[0].ran_in, {})
            platform = hosts.get(scored[0].axes.host or "", setup.platform)
            entry = replace(
                entry, note=fp32_note([cases[result.id] for result in scored], platform, run.site_cards)
            )
        entries.append(entry)
    return entries


def _fleet_score(fleet: FleetVerdict) -> tuple[Score | None, Score | None]:
    """Return the median host's score as (score, partial score).

    It counts as a full score only if every host has a full score.
    """
    scores = sorted(
        filter(None, (host.score or host.partial_score for host in fleet.hosts)),
        key=lambda score: score.value,
    )
    middle = scores[(len(scores) - 1) // 2] if scores else None
    return (middle, None) if all(host.score for host in fleet.hosts) else (None, middle)


@without_collecting()
def make_report(run: Run) -> Report:
    """Analyse a stored run and return its report."""
    manifest, setup = run.manifest, run.manifest.setup
    head = (
        run.path,
        manifest.created,
        manifest.trainmark,
        SuiteName(manifest.suite.name, manifest.suite.version),
    )
    if setup is None:
        return Report(FORMAT, False, *head)
    complete, run = is_complete(run), with_edits_invalid(run)
    parities = [judge(evidence) for evidence in run.parities]
    summaries = summarise_cases(run, setup)
    results = with_expectations(run, setup, {name: case.result for name, case in summaries.items()})
    scores = _scores(run, setup, results)
    fleet = judge_fleet(run, setup, results, scores) if manifest.plan.each_host else None
    baseline = (scores[0].score, scores[0].partial_score) if scores else (None, None)
    score, partial_score = _fleet_score(fleet) if fleet else baseline
    return Report(
        FORMAT,
        complete,
        *head,
        size=setup.size or None,
        device=setup.device or None,
        device_model=setup.device_model,
        rounds=setup.timing.rounds,
        score=score,
        partial_score=partial_score,
        scores=scores,
        cases=list(results.values()),
        comparisons=compare_cases(setup.cases, results, parities),
        parity=parities,
        scaling=find_scaling(setup.cases, results),
        stacks=_stacks(run, setup),
        fleet=fleet,
        acceptance=judge_acceptance(run, results, fleet, complete),
        earlier_attempts=run.attempts,
        legs=[invocation for invocation in run.legs if invocation.hosts],
        digests={
            **manifest.digests,
            "data": digest({name: source.digest for name, source in setup.sources.items()}),
        },
        data=_data_uses(setup),
        findings=[
            *low_findings(results.values()),
            *paired.findings(setup.cases, results),
            *findings.find(run, setup, {name: case.findings for name, case in summaries.items()}),
        ],
        platform=setup.platform,
        problems=find_problems(setup.platform, setup.device) if setup.platform else [],
        lost_records=run.unrepaired_records,
        names_workloads=manifest.plan.names_workloads,
    )
