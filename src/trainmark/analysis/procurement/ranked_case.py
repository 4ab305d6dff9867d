"""The one case by which `--rank-by` ranks bids, as each bid measured it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trainmark.analysis.results import CaseResult
from trainmark.analysis.score import Score, score_of
from trainmark.analysis.stats import Estimate
from trainmark.errors import UserError, suggest
from trainmark.plan.cases import Case
from trainmark.plan.options.plan import Plan
from trainmark.store.records import Run, Setup

_LAYOUT_OPTIONS = ("tp", "pp", "ep", "shard", "recompute", "micro_batch")
_BATCH_OPTIONS = ("batch", "global_batch")


@dataclass(frozen=True)
class RankedCase:
    """What a bid measured of the case, and what follows for the devices that it offers."""

    id: str
    unit: str
    hosts: int
    devices: int  # that it was measured on
    global_batch: int
    rate: Estimate  # of all those devices together
    offered_rate: Estimate | None  # that rate times the offered devices over the measured ones
    is_extrapolated: bool  # the offered devices are not as many as the measured ones


def with_vendors_layout(plan: Plan, run: Run) -> Plan:
    """Return the plan with the bid's values for the layout and the batch, where the plan leaves them open.

    These options would change the work of other workloads, so the bid must have only large language models.
    It may give one value for each, since the best of many tries would flatter it.
    """
    setup, vendors = run.manifest.setup, run.manifest.plan
    if not (setup and all(case.definition.architecture and case.layout for case in setup.cases)):
        return plan
    names = (*_LAYOUT_OPTIONS, *(() if plan.batch or plan.global_batch else _BATCH_OPTIONS))
    chosen = {name: getattr(vendors, name) for name in names if not getattr(plan, name)}
    return plan.model_copy(
        update={
            name: value for name, value in chosen.items() if not isinstance(value, list) or len(value) == 1
        }
    )


def _work(case: Case) -> tuple[object, ...]:
    """Return what identifies a case in every bid. Its id does not, as it spells out the vendor's choices."""
    return case.workload, *(pair for pair in case.varied.items() if pair[0] != "stack")


def find_cases(name: str, setups: Mapping[str, Setup]) -> dict[str, Case]:
    """Return each bid's case that a workload's name, or the case's id in any one bid, stands for."""
    cases = [case for setup in setups.values() for case in setup.cases]
    wanted = name.strip().lower()
    named = {_work(case): case.id for case in cases[::-1] if wanted in (case.id, case.workload.lower())}
    if cases and not named:
        known = dict.fromkeys(case.id if case.varied else case.workload for case in cases)
        raise UserError(
            f"--rank-by: the plan has no workload or case '{name:.80}'.{suggest(wanted[:80], known)}"
        )
    if len(named) > 1:
        raise UserError(
            f"--rank-by: the plan has {len(named)} cases of {name}. "
            f"Name one of them: {', '.join(reversed(named.values()))}."
        )
    found = {}
    for path, setup in setups.items():
        if not (matches := [case for case in setup.cases if _work(case) in named]):
            raise UserError(f"--rank-by: {path} has no case like {name}. Name a case that all bids ran.")
        found[path] = matches[0]
    return found


def case_score(case: Case, result: CaseResult) -> Score:
    """Return the score of a case alone, which is its rate for each device."""
    score = score_of([replace(result, weight=1)], {case.id: case})
    assert score  # a bid that follows the plan has every round
    unit = f"{result.unit} for each {'rank' if 'cpu' in result.devices else 'device'}"
    return replace(score, unit=result.marked_unit(unit))


def measure(case: Case, result: CaseResult, offered_devices: int | None) -> RankedCase:
    """Return the case's rate on the devices that ran it, and in proportion on the offered ones."""
    assert result.rate
    rate = result.rate.times(case.axes.copies)
    return RankedCase(
        case.id,
        result.marked_unit(result.unit),
        len(result.rounds[-1].hosts),
        case.processes,
        case.axes.batch * (case.layout.replicas if case.layout else case.axes.ranks),
        rate,
        rate.times(offered_devices / case.processes) if offered_devices else None,
        offered_devices not in (None, case.processes),
    )
