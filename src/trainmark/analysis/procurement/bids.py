"""Ranks bids: runs of one plan on the machines that vendors offer."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainmark.analysis import stats
from trainmark.analysis.compare.reweight import climbs, reweigh, weight_dependence
from trainmark.analysis.procurement import ranked_case
from trainmark.analysis.procurement.compliance import find_departures
from trainmark.analysis.procurement.energy import Energy, EnergyTerms, count_energy, why_no_power
from trainmark.analysis.procurement.ranked_case import RankedCase
from trainmark.analysis.report import Report, make_report
from trainmark.analysis.results import CaseResult
from trainmark.analysis.score import Score
from trainmark.analysis.stats import UNPAIRED_MARGIN, verdict
from trainmark.errors import UserError
from trainmark.plan.files.suite import Suite
from trainmark.plan.options.plan import Plan
from trainmark.plan.scorings import scorings
from trainmark.store.records import FORMAT, Run, Setup


@dataclass(frozen=True)
class Offer:
    """A vendor's run, with the price and the number of devices if they are given."""

    run: Run
    worker: str  # the digest of the code in its folder
    price: float | None = None
    devices: int | None = None
    wall_factor: float = 1.0  # the power at the wall over that of the devices


@dataclass(frozen=True)
class Bid:
    """An offer's score and place in the ranking, or its departures from the plan."""

    run: str
    device_model: str | None
    departures: list[str]
    price: float | None
    devices: int | None
    score: Score | None = None
    rank: int | None = None
    value: float | None = None  # score * devices / price, or over the total cost if energy counts
    value_rank: int | None = None
    value_low: float | None = None  # these two are the value's 95% interval
    value_high: float | None = None
    case: RankedCase | None = None  # with --rank-by
    energy: Energy | None = None
    why_no_energy: str | None = None  # if energy counts, such a bid has no value


@dataclass(frozen=True)
class Tender:
    """The ranking of all bids."""

    format: int
    bids: list[Bid]
    scaling_ranks: list[int]  # the counts that all ranked bids share
    winner: str | None = None  # the highest score, which wins only if `lead` is "faster"
    lead: str | None = None  # the verdict on its score over that of the nearest rival
    value_winner: str | None = None  # None unless it clearly leads every other bid
    winner_by_plan_weights: str | None = None  # None unless it clearly leads every other bid
    depends_on_weights: bool | None = None  # None if the rounds cannot tell
    rivals_lead_in: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # The bid that is ahead, and those that it does not clearly lead.
    contenders: list[str] = dataclasses.field(default_factory=list)
    value_contenders: list[str] = dataclasses.field(default_factory=list)
    rank_by: str | None = None  # the workload or case whose rate for each device is the score
    energy_terms: EnergyTerms | None = None
    # With --rank-by, the bid that clearly leads in value only if rates change in proportion to the devices,
    value_winner_if_linear: str | None = None
    # and the share of its extrapolated rate that it must reach to keep that lead.
    least_scaling_efficiency: float | None = None


@dataclass(frozen=True)
class _Basis:
    """A bid's score, and the cases that it is made of."""

    score: Score
    cases: list[CaseResult]
    case: RankedCase | None = None


def _data_mismatches(offers: Sequence[Offer]) -> dict[str, list[str]]:
    """Return, by run, the data sets whose digest is not that of a majority of the bids.

    The buyer may not have the data, so the bids are checked against each other.
    """
    by_name: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for offer in offers:
        for name, source in (offer.run.manifest.setup.sources if offer.run.manifest.setup else {}).items():
            by_name[name][offer.run.path] = source.digest
    found = collections.defaultdict(list)
    for name, digests in by_name.items():
        counts = collections.Counter(digests.values())
        for path, digest in digests.items():
            if 2 * counts[digest] <= len(digests):
                found[path].append(f"its {name} differs from that of other bids")
    return found


def _ranking(values: Mapping[str, float]) -> dict[str, int]:
    return {name: 1 + sum(other > value for other in values.values()) for name, value in values.items()}


def _scores(reports: Mapping[str, Report]) -> dict[str, Score]:
    found = {path: report.score for path, report in reports.items() if report.score}
    return dict(sorted(found.items(), key=lambda item: -item[1].value))


def _leads(rounds: Mapping[str, Sequence[float]]) -> dict[str, str | None]:
    """Return the bids from the highest median down, each with the verdict on the first one's lead over it."""
    order = sorted(rounds, key=lambda path: -statistics.median(rounds[path]))
    return {
        path: verdict(stats.unpaired_ratio(rounds[path], rounds[order[0]]), UNPAIRED_MARGIN)
        if place
        else None
        for place, path in enumerate(order)
    }


def _contenders(rounds: Mapping[str, Sequence[float]]) -> list[str]:
    """Return the bid with the highest median, followed by those that it does not clearly lead."""
    return [path for path, lead in _leads(rounds).items() if lead != "faster"]


def _clear_winner(contenders: Sequence[str]) -> str | None:
    return contenders[0] if len(contenders) == 1 else None


def _with_winner(tender: Tender, scores: Mapping[str, Score]) -> Tender:
    rounds = {path: score.rounds for path, score in scores.items()}
    contenders, leads = _contenders(rounds), _leads(rounds).values()
    return dataclasses.replace(
        tender,
        winner=contenders[0],
        lead=next((lead for lead in ("unclear", "same", "faster") if lead in leads), None),
        contenders=contenders,
    )


def _with_weights(tender: Tender, reports: Mapping[str, Report], by_plan: Mapping[str, Report]) -> Tender:
    assert tender.winner
    plan_rounds = {path: score.rounds for path, score in _scores(by_plan).items()}
    by_plan_weights = _clear_winner(_contenders(plan_rounds))
    depends, rivals_lead_in = weight_dependence(tender.winner, reports)
    return dataclasses.replace(
        tender,
        winner_by_plan_weights=by_plan_weights,
        depends_on_weights=by_plan_weights not in (None, tender.winner) or depends,
        rivals_lead_in=rivals_lead_in,
    )


def _with_value_winner(tender: Tender, rounds: Mapping[str, Sequence[float]]) -> Tender:
    """Name the bid with the best value, if what was measured shows one.

    For a bid without energy readings, `rounds` has its value if its energy were free. The leader must be
    ahead even of that.
    """
    bids = {bid.run: bid for bid in tender.bids}
    if not (leader := next((bid for bid in tender.bids if bid.value_rank == 1), None)):
        return tender
    leads = {
        path: stats.unpaired_ratio(rounds[path], rounds[leader.run])
        for path in sorted(rounds, key=lambda path: -statistics.median(rounds[path]))
        if path != leader.run
    }
    rivals = [path for path, lead in leads.items() if verdict(lead, UNPAIRED_MARGIN) != "faster"]
    tender = dataclasses.replace(tender, value_contenders=[leader.run, *rivals])
    if rivals:
        return tender
    # Scaling a rate up in proportion favours a bid, and scaling it down may wrong it.
    is_favoured = leader.case and leader.case.is_extrapolated
    wrongs_a_rival = any(
        (case := bids[path].case) and case.devices > (bids[path].devices or 0) for path in leads
    )
    if not (leads and (is_favoured or wrongs_a_rival)):
        return dataclasses.replace(tender, value_winner=leader.run)
    least = (1 + UNPAIRED_MARGIN) / min(lead.low or lead.value for lead in leads.values())
    return dataclasses.replace(
        tender, value_winner_if_linear=leader.run, least_scaling_efficiency=least if is_favoured else None
    )


def _departures(
    plan: Plan, suite: Suite, offers: Sequence[Offer], worker: str, is_layout_free: bool
) -> dict[str, list[str]]:
    departures = {}
    for offer in offers:
        allowed = ranked_case.with_vendors_layout(plan, offer.run) if is_layout_free else plan
        departures[offer.run.path] = find_departures(allowed, suite, offer.run, offer.worker, worker)
    compliant = [offer for offer in offers if not departures[offer.run.path]]
    for path, found in _data_mismatches(compliant).items():
        departures[path] += found
    return departures


def _weighed_reports(
    compliant: Sequence[tuple[Offer, Setup]], suite: Suite, weights: Suite | None
) -> tuple[dict[str, Report], dict[str, Report], list[int]]:
    """Return the reports by these weights and by the plan's own, and the rank counts that all bids share."""
    rank_counts = [
        {case.axes.ranks for case in setup.cases if climbs(case, offer.run)} for offer, setup in compliant
    ]
    shared = set.intersection(*rank_counts) if rank_counts else set()
    # Only what the plan ran can be scored: a plan may leave out part of its suite.
    ran = {case.workload for _, setup in compliant for case in setup.cases}
    if (
        weights
        and compliant
        and (
            absent := [name for name, entry in weights.workloads.items() if entry.weight and name not in ran]
        )
    ):
        raise UserError(
            f"--suite gives weight to {', '.join(absent)}, which the plan did not run. Remove that."
        )
    planned = suite.model_copy(
        update={"workloads": {name: entry for name, entry in suite.workloads.items() if name in ran}}
    )

    def weighed(chosen: Suite) -> dict[str, Report]:
        return {offer.run.path: make_report(reweigh(offer.run, chosen, shared)) for offer, _ in compliant}

    by_plan = weighed(planned)
    return weighed(weights) if weights else by_plan, by_plan, sorted(shared)


def _by_score(compliant: Sequence[tuple[Offer, Setup]], reports: Mapping[str, Report]) -> dict[str, _Basis]:
    bases = {}
    for offer, setup in compliant:
        report = reports[offer.run.path]
        if report.score:
            # The score is the first, which has the first value of each axis that the plan varies.
            weights = {case.id: case.weight for case in report.cases}
            weighed = [
                dataclasses.replace(case, weight=weights[case.id])
                for case in setup.cases
                if case.id in weights
            ]
            scored = scorings(offer.run.manifest.plan, weighed)[0].cases
            bases[offer.run.path] = _Basis(report.score, [case for case in report.cases if case.id in scored])
    return bases


def _by_case(name: str, compliant: Sequence[tuple[Offer, Setup]]) -> dict[str, _Basis]:
    cases, bases = ranked_case.find_cases(name, {offer.run.path: setup for offer, setup in compliant}), {}
    for offer, _ in compliant:
        case = cases[offer.run.path]
        result = next(result for result in make_report(offer.run).cases if result.id == case.id)
        bases[offer.run.path] = _Basis(
            ranked_case.case_score(case, result),
            [dataclasses.replace(result, weight=1)],
            ranked_case.measure(case, result, offer.devices),
        )
    return bases


def _bid(
    offer: Offer, departures: list[str], basis: _Basis | None, terms: EnergyTerms | None
) -> tuple[Bid, list[float]]:
    """Return a bid without its ranks, and its value in each round with whatever costs are known."""
    setup = offer.run.manifest.setup
    bid = Bid(offer.run.path, setup.device_model if setup else None, departures, offer.price, offer.devices)
    if basis:
        bid = dataclasses.replace(bid, score=basis.score, case=basis.case)
    if not (basis and offer.price and offer.devices):
        return bid, []
    costs = [offer.price] * len(basis.score.rounds)
    if terms and (reason := why_no_power(basis.cases)):
        bid = dataclasses.replace(bid, why_no_energy=reason)
    elif terms:
        energy, costs = count_energy(basis.cases, offer.price, offer.devices, offer.wall_factor, terms)
        bid = dataclasses.replace(bid, energy=energy)
    rounds = [score * offer.devices / cost for score, cost in zip(basis.score.rounds, costs, strict=True)]
    if not bid.why_no_energy:
        value = stats.median(rounds)
        bid = dataclasses.replace(bid, value=value.value, value_low=value.low, value_high=value.high)
    return bid, rounds


def _ranked(bids: Sequence[Bid]) -> list[Bid]:
    ranks = _ranking({bid.run: bid.score.value for bid in bids if bid.score})
    value_ranks = _ranking({bid.run: bid.value for bid in bids if bid.value})
    placed = [
        dataclasses.replace(bid, rank=ranks.get(bid.run), value_rank=value_ranks.get(bid.run)) for bid in bids
    ]
    return sorted(placed, key=lambda bid: bid.rank or len(bids) + 1)


def rank_bids(
    plan: Plan,
    suite: Suite,
    weights: Suite | None,
    offers: Sequence[Offer],
    worker: str,
    rank_by: str | None = None,
    energy_terms: EnergyTerms | None = None,
) -> Tender:
    """Rank the offers that follow the plan, by score and by score for the cost.

    `weights` is a suite whose weights replace the plan's. `worker` is the digest of the buyer's worker code.
    `rank_by` names a workload or a case whose rate for each device replaces the score.
    """
    departures = _departures(plan, suite, offers, worker, is_layout_free=rank_by is not None)
    compliant = [
        (offer, offer.run.manifest.setup)
        for offer in offers
        if not departures[offer.run.path] and offer.run.manifest.setup
    ]
    if len(sizes := sorted({setup.size for _, setup in compliant})) > 1:
        raise UserError(
            f"The bids are of different sizes, {' and '.join(sizes)}. The plan must state a size."
        )
    kinds = {case.definition.is_inference for _, setup in compliant for case in setup.cases}
    if rank_by is None and kinds == {True}:
        raise UserError("The plan has only inference, which has no score. Name a case with --rank-by.")
    reports, by_plan, shared = _weighed_reports(compliant if rank_by is None else [], suite, weights)
    bases = _by_score(compliant, reports) if rank_by is None else _by_case(rank_by, compliant)
    judged = [
        _bid(offer, departures[offer.run.path], bases.get(offer.run.path), energy_terms) for offer in offers
    ]
    tender = Tender(
        FORMAT, _ranked([bid for bid, _ in judged]), shared, rank_by=rank_by, energy_terms=energy_terms
    )
    if not bases:
        return tender
    tender = _with_winner(tender, {path: basis.score for path, basis in bases.items()})
    tender = _with_value_winner(tender, {bid.run: rounds for bid, rounds in judged if rounds})
    return _with_weights(tender, reports, by_plan) if reports else tender
