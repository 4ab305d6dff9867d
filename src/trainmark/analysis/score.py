"""The score: a weighted geometric mean of rates per rank."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainmark.analysis import stats
from trainmark.analysis.results import CaseResult
from trainmark.plan.cases import Case, Scoring, Value
from trainmark.plan.files.suite import Suite
from trainmark.worker.status import Status

MAX_TUNING = "max"


@dataclass(frozen=True)
class Score:
    """The median of the per-round scores, with its 95% interval."""

    value: float
    low: float | None
    high: float | None
    rounds: list[float]
    modified: bool
    verified: bool = True  # it has no imported rate and no external command's
    tuning: str | None = None  # of its cases that train, if they all state the same
    modified_axes: list[str] = field(default_factory=list)
    unit: str | None = None  # if all of its cases are large language models. Other scores mix units

    @property
    def is_at_max(self) -> bool:
        return self.tuning == MAX_TUNING

    @property
    def departures(self) -> list[str]:
        """The modified axes that need a caveat. The tuning `max` gets a label instead."""
        return [axis for axis in self.modified_axes if not (axis == "tuning" and self.is_at_max)]


@dataclass(frozen=True)
class ScoreEntry:
    """The score and the subscores for one combination of axis values."""

    axes: dict[str, Value]
    score: Score | None
    partial_score: Score | None  # over the weighted cases that are ok, when some are not
    missing: list[str]  # the weighted workloads that are absent or not ok
    modified: list[str]  # the axes on which its cases depart from the suite
    subscores: dict[str, Score]  # by tag, where every workload with the tag is ok
    note: str | None = None  # what the score does not measure on this card


def geometric_mean(weighted_rates: Iterable[tuple[float, float]]) -> float:
    """Return the weighted geometric mean of (weight, rate) pairs."""
    pairs = list(weighted_rates)
    return math.exp(
        sum(weight * math.log(rate) for weight, rate in pairs) / sum(weight for weight, _ in pairs)
    )


def score_of(results: Sequence[CaseResult], cases: Mapping[str, Case]) -> Score | None:
    """Return the score over the rounds that all of the cases have finished, or None if there are none."""
    rates = [
        {round_result.round: round_result.rate for round_result in result.rounds if round_result.rate}
        for result in results
    ]
    shared = sorted(set.intersection(*(set(by_round) for by_round in rates))) if rates else []
    scores = [
        geometric_mean(
            (result.weight, rate[number] / (result.axes.ranks or 1))
            for result, rate in zip(results, rates, strict=True)
        )
        for number in shared
    ]
    if not scores:
        return None
    planned = [cases[result.id] for result in results]
    modified = sorted({axis for case in planned for axis in case.modified})
    tunings = {case.axes.tuning for case in planned if case.definition.trains} - {""}
    unit = f"tokens/s for each {'rank' if 'cpu' in results[0].devices else 'device'}"
    return Score(
        **vars(stats.median(scores)),
        rounds=scores,
        modified=bool(modified),
        verified=all(result.verified for result in results),
        tuning=tunings.pop() if len(tunings) == 1 else None,
        modified_axes=modified,
        unit=unit if all(case.definition.architecture for case in planned) else None,
    )


def score_entry(
    scoring: Scoring, suite: Suite, cases: Mapping[str, Case], results: Mapping[str, CaseResult]
) -> ScoreEntry:
    """Score one combination of axis values. The score is partial if a weighted workload is not ok."""
    members = [results[case_id] for case_id in scoring.cases]
    ok_results = [result for result in members if result.status == Status.OK]
    ok_workloads = {result.workload for result in members} - {
        result.workload for result in members if result.status != Status.OK
    }
    unscored = set(scoring.inference) - {result.workload for result in members}
    weighted = {
        name: entry for name, entry in suite.workloads.items() if entry.weight and name not in unscored
    }
    missing = [name for name in weighted if name not in ok_workloads]
    modified = sorted({axis for case_id in scoring.cases for axis in cases[case_id].modified})
    if score := score_of(ok_results, cases):  # a case that failed still marks the partial score of the others
        score = replace(score, modified=bool(modified), modified_axes=modified)
    subscores = {}
    for tag in sorted({tag for entry in weighted.values() for tag in entry.tags}):
        if all(name in ok_workloads for name, entry in weighted.items() if tag in entry.tags):
            tagged = [result for result in ok_results if tag in result.tags]
            if subscore := score_of(tagged, cases):
                subscores[tag] = subscore
    return ScoreEntry(
        scoring.axes, None if missing else score, score if missing else None, missing, modified, subscores
    )
