"""The output of `compare --plan`: a ranking of bids."""

import math
from collections.abc import Sequence
from typing import Any

from trainmark.analysis.procurement.bids import Bid, Tender
from trainmark.analysis.stats import UNPAIRED_MARGIN, value_of
from trainmark.present.document import (
    Document,
    Heading,
    Items,
    Table,
    count,
    marked,
    names,
    number,
    section,
    span,
)
from trainmark.present.formats import View
from trainmark.present.views.comparison import weights_sentence

_CASE_AND_ENERGY_COLUMNS = (
    "case",
    "measured_devices",
    "measured_rate",
    "offered_rate",
    "is_extrapolated",
    "device_watts",
    "kwh",
    "energy_cost",
    "total_cost",
)


def _leader_sentence(what: str, contenders: Sequence[str]) -> str:
    first, *rivals = contenders
    if not rivals:
        return f"The {what} is that of {first}."
    return (
        f"No bid has clearly the {what}: {first} is not shown to lead {names(rivals)} by the "
        f"{UNPAIRED_MARGIN:.0%} margin between separate runs."
    )


def _value_sentences(tender: Tender) -> Document:
    what = "best value for the total cost" if tender.energy_terms else "best value for the price"
    unread = [bid.run for bid in tender.bids if bid.why_no_energy]
    if leader := tender.value_winner_if_linear:
        least = tender.least_scaling_efficiency
        needs = (
            f" It must reach {math.ceil(100 * least)}% of its extrapolated rate to keep that lead."
            if least
            else ""
        )
        return [
            f"No bid is shown to have the {what}. If rates change in proportion to the devices, "
            f"which was not measured, it is {leader}.{needs}"
        ]
    if not tender.value_contenders:
        return ["No bid can be ranked by value, as none has readings of its power."] if unread else []
    if doubtful := [name for name in tender.value_contenders if name in unread]:
        return [
            f"No bid has clearly the {what}. Of those with readings of their power, "
            f"{tender.value_contenders[0]} is ahead. The energy of {names(doubtful)} is unknown, "
            "and could be low enough to change that."
        ]
    even = (
        f" That holds even if the energy of {names(unread)} is free."
        if unread and tender.value_winner
        else ""
    )
    return [_leader_sentence(what, tender.value_contenders) + even]


def _answer(tender: Tender) -> Document:
    if not tender.winner:
        return ["No bid can be ranked."]
    what = f"highest rate for each device in {tender.rank_by}" if tender.rank_by else "highest score"
    lines: Document = [_leader_sentence(what, tender.contenders), *_value_sentences(tender)]
    if tender.rank_by:
        return lines
    if tender.value_contenders:
        lines.append("The value assumes that rates grow in proportion to the devices.")
    if tender.winner_by_plan_weights not in (None, tender.winner):
        lines.append(
            f"The result depends on the weights: by the plan's own, {tender.winner_by_plan_weights} wins."
        )
    elif tender.lead:
        lines.append(weights_sentence(tender.depends_on_weights, tender.rivals_lead_in))
    if tender.scaling_ranks:
        lines.append(
            f"Scaling counts at the ranks that all share: {', '.join(map(str, tender.scaling_ranks))}."
        )
    return lines


def _case_notes(bids: Sequence[Bid]) -> Document:
    cases = [bid.case for bid in bids if bid.case]
    notes: Document = []
    if any(case.is_extrapolated for case in cases):
        notes.append(
            "An extrapolated rate is the measured one times the offered devices over the measured ones. "
            "More devices usually lose more to communication, and fewer may not hold the model."
        )
    if len({case.devices for case in cases}) > 1:
        notes.append(
            "The bids were measured on different numbers of devices, which affects the rate of each."
        )
    if len({case.global_batch / case.devices for case in cases}) > 1:
        notes.append(
            "The bids have different batches for each device, and a larger one hides more communication. "
            "A plan can fix `ranks` and `global_batch`."
        )
    return notes


def _cases(tender: Tender) -> Document:
    measured = [(bid, bid.case) for bid in tender.bids if bid.case]
    if not measured:
        return []
    unit = measured[0][1].unit
    rows = [
        [
            bid.run,
            case.id,
            case.global_batch,
            f"{count(case.devices, 'device')} on {count(case.hosts, 'host')}",
            number(case.rate.value),
            span(case.rate.low, case.rate.high),
            bid.devices or "-",
            "-" if not case.offered_rate else number(case.offered_rate.value),
            "-" if not case.offered_rate else "extrapolated" if case.is_extrapolated else "measured",
        ]
        for bid, case in measured
    ]
    header = ["bid", "case", ">global batch", "measured on", f">{unit}", "95% interval"]
    header += [">offered devices", f">their {unit}", "which is"]
    return [*section("What was measured", Table(header, rows)), *_case_notes(tender.bids)]


def _energy(tender: Tender) -> Document:
    if not (terms := tender.energy_terms):
        return []
    counted = [(bid, bid.energy) for bid in tender.bids if bid.energy]
    rows = [
        [
            bid.run,
            number(energy.device_watts.value),
            span(energy.device_watts.low, energy.device_watts.high),
            number(value_of(energy.device_joules_per_item)),
            f"{energy.wall_factor:g}",
            number(energy.kwh),
            number(energy.cost),
            number(energy.total_cost),
        ]
        for bid, energy in counted
    ]
    header = ["bid", ">W for each device", "95% interval", ">J/item", ">wall factor", ">kWh", ">energy cost"]
    unread = [f"{bid.run} has no value: {bid.why_no_energy}." for bid in tender.bids if bid.why_no_energy]
    if not (rows or unread):
        return []
    rest = (
        "The wall factor stands for them, and is the buyer's assumption."
        if any(energy.wall_factor > 1 for _, energy in counted)
        else "They are left out, so the cost is too low. Give --wall-factor to allow for them."
    )
    counted_part: Document = [
        Table([*header, ">total cost"], rows),
        f"Energy costs {terms.kwh_price:g} for a kWh. The offered devices draw the measured power for "
        f"{100 * terms.utilisation:g}% of {terms.years:g} year{'s' * (terms.years != 1)}, "
        "and idle time counts as no energy.",
        "The devices' power is not the power at the wall. CPUs, memory, the network, power supplies and "
        f"cooling were not measured. {rest}",
    ]
    return [
        Heading("Energy"),
        *(counted_part if rows else []),
        *([Items(unread)] if unread else []),
    ]


def _document(tender: Tender) -> Document:
    rows = [
        [
            bid.rank or "unranked",
            bid.run,
            bid.device_model,
            marked(number(bid.score.value), bid.score.verified) if bid.score else "-",
            span(bid.score.low, bid.score.high) if bid.score else "-",
            bid.devices or "-",
            number(bid.price),
            number(bid.value),
            span(bid.value_low, bid.value_high),
            bid.value_rank or "-",
        ]
        for bid in tender.bids
    ]
    scores = [bid.score for bid in tender.bids if bid.score]
    title = scores[0].unit if tender.rank_by and scores else "score"
    cost = "total cost" if tender.energy_terms else "price"
    header = [
        "place",
        "bid",
        "device",
        f">{title} at max" if any(score.is_at_max for score in scores) else f">{title}",
        "95% interval",
        ">devices",
        ">price",
        f">{'rate' if tender.rank_by else 'score'} x devices / {cost}",
        "95% interval",
        ">place by value",
    ]
    return [
        *_answer(tender),
        Table(header, rows),
        *_cases(tender),
        *_energy(tender),
        *section(
            "Departures from the plan",
            Items([f"{bid.run}: {departure}" for bid in tender.bids for departure in bid.departures]),
        ),
    ]


def _case_and_energy(bid: Bid) -> list[Any]:
    case, energy = bid.case, bid.energy
    return [
        *(
            (case.id, case.devices, case.rate.value, value_of(case.offered_rate), case.is_extrapolated)
            if case
            else [None] * 5
        ),
        *((energy.device_watts.value, energy.kwh, energy.cost, energy.total_cost) if energy else [None] * 4),
    ]


def _sheet(tender: Tender) -> Table:
    rows = [
        [
            bid.rank,
            bid.run,
            bid.device_model,
            bid.score.value if bid.score else None,
            bid.devices,
            bid.price,
            bid.value,
            bid.value_rank,
            "; ".join(bid.departures),
            bid.value_low,
            bid.value_high,
        ]
        for bid in tender.bids
    ]
    header = ["rank", "run", "device_model", "score", "devices", "price", "value", "value_rank", "departures"]
    header += ["value_low", "value_high"]
    if tender.rank_by or tender.energy_terms:
        header += _CASE_AND_ENERGY_COLUMNS
        rows = [[*row, *_case_and_energy(bid)] for row, bid in zip(rows, tender.bids, strict=True)]
    return Table(header, rows)


TENDER = View(_document, _sheet)
