"""The report of a run. Its fields are those of `report --format json`."""

from dataclasses import dataclass, field

from trainmark.analysis import findings
from trainmark.analysis.comparisons import Comparison, compare_cases
from trainmark.analysis.findings import Finding
from trainmark.analysis.results import CaseResult, is_dropped, summarise
from trainmark.analysis.score import Score, ScoreEntry, score_entry
from trainmark.store.records import FORMAT, Run, Setup
from trainmark.system.problems import Problem, find_problems
from trainmark.worker.facts import Platform


@dataclass(frozen=True)
class DataUse:
    name: str
    format: str
    items: int
    digest: str
    workloads: list[str]


@dataclass(frozen=True)
class SuiteName:
    name: str
    version: str


@dataclass(frozen=True)
class Report:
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
    data: list[DataUse] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    platform: Platform | None = None
    problems: list[Problem] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.complete and all(case.status == "ok" for case in self.cases)


def _is_complete(run: Run, setup: Setup) -> bool:
    return all(
        len(trials) == setup.timing.rounds or is_dropped([trial.ending.status for trial in trials])
        for trials in run.trials.values()
    )


def _data_uses(setup: Setup) -> list[DataUse]:
    return [
        DataUse(
            name,
            source.format,
            source.items,
            source.digest,
            list(dict.fromkeys(case.workload for case in setup.cases if case.axes.data == name)),
        )
        for name, source in setup.sources.items()
    ]


def make_report(run: Run) -> Report:
    manifest, setup = run.manifest, run.manifest.setup
    head = (
        run.path,
        manifest.created,
        manifest.trainmark,
        SuiteName(manifest.suite.name, manifest.suite.version),
    )
    if setup is None:
        return Report(FORMAT, False, *head)
    cases = {case.id: case for case in setup.cases}
    results = {case.id: summarise(case, setup.device, run.trials[case.id]) for case in setup.cases}
    scores = [score_entry(scoring, manifest.suite, cases, results) for scoring in setup.scorings]
    return Report(
        FORMAT,
        _is_complete(run, setup),
        *head,
        size=setup.size,
        device=setup.device,
        device_model=setup.device_model,
        rounds=setup.timing.rounds,
        score=scores[0].score if scores else None,
        partial_score=scores[0].partial_score if scores else None,
        scores=scores,
        cases=list(results.values()),
        comparisons=compare_cases(setup.cases, results),
        data=_data_uses(setup),
        findings=findings.find(run, setup, results),
        platform=setup.platform,
        problems=find_problems(setup.platform),
    )
