"""Finds the hosts that restore checkpoints slowly, and those whose reads may have come from a cache."""

import collections
import statistics
from collections.abc import Iterator, Mapping

from trainmark.analysis.acceptance.case_faults import SLOW_SHARE_OF_SHARED_PARTS
from trainmark.analysis.acceptance.faults import UNCLEAR, CaseFault, Fault, NotChecked
from trainmark.analysis.acceptance.slowness import slow_members
from trainmark.analysis.metrics.checkpoints import BYPASSED
from trainmark.analysis.metrics.registry import METRICS
from trainmark.analysis.results import CaseResult
from trainmark.plan.options.hostlist import fold
from trainmark.plan.order import across_hosts
from trainmark.store.records import Setup


def slow_restores(setup: Setup, results: Mapping[str, CaseResult]) -> Iterator[Fault]:
    """Yield the hosts that read far more slowly than the others. Saving is a case's rate, judged as any."""
    for cases in across_hosts(setup.cases):
        rated = [
            (case, rates) for case in cases if (rates := results[case.id].values_of(METRICS["restore_rate"]))
        ]
        if len(rated) < 2:
            continue
        usual, slow = slow_members([rates for _, rates in rated], SLOW_SHARE_OF_SHARED_PARTS, len(results))
        for index, is_beyond_chance in slow.items():
            case, rates = rated[index]
            text = f"{case.workload} restores at {statistics.median(rates) / usual:.0%} of the usual rate"
            kind = "slow" if is_beyond_chance else UNCLEAR
            yield CaseFault(
                str(case.axes.host), kind, "path to the storage", text, case=case.id, workload=case.workload
            )


def unproven_reads(results: Mapping[str, CaseResult]) -> Iterator[NotChecked]:
    """Yield the hosts whose restores are not known to have come from the storage, by the reason."""
    hosts = collections.defaultdict(set)
    for result in results.values():
        if result.checkpoints and result.checkpoints.cache != BYPASSED:
            hosts[str(result.checkpoints.cache_reason)].add(str(result.axes.host))
    for reason, named in hosts.items():
        yield NotChecked("reading from the storage", reason, fold(named))
