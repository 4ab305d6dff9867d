"""The `compare` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmark.cli.options import Weights
from trainmark.cli.output import NOT_OK, Format, Output, deliver
from trainmark.errors import UserError

if TYPE_CHECKING:
    from trainmark.analysis.compare.across_runs import RunComparison
    from trainmark.analysis.procurement.bids import Tender
    from trainmark.analysis.procurement.energy import EnergyTerms


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders or archives, the baseline first.")
    ],
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rank the runs as bids on this plan.")
    ] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="P,...", help="With --plan: each bid's price, in order.")
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="With --plan: each bid's number of devices, in order."),
    ] = None,
    suite: Weights = None,
    format_name: Format = "text",
    output: Output = None,
    metric_name: Annotated[
        str,
        typer.Option("--metric", metavar="NAME", help="The metric to compare, such as peak_memory_bytes."),
    ] = "rate",
    unit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="What one run's items or samples are, such as images."),
    ] = None,
    rank_by: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --plan: rank by this workload or case, not by the score."),
    ] = None,
    kwh_price: Annotated[
        str | None, typer.Option(metavar="P", help="With --plan: count energy at this price for a kWh.")
    ] = None,
    years: Annotated[
        str | None, typer.Option(metavar="N", help="With --kwh-price: the years of use.")
    ] = None,
    utilisation: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE", help="With --kwh-price: the share of the time spent training. [default: 1]"
        ),
    ] = None,
    wall_factor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="F,...",
            help="With --kwh-price: the power at the wall over the devices', for all bids or for each. "
            "[default: 1]",
        ),
    ] = None,
) -> None:
    """Compare two runs, or rank bids on a plan."""
    from trainmark.analysis.procurement.bids import Tender
    from trainmark.present.html.between import comparison_page
    from trainmark.present.views.bids import TENDER
    from trainmark.present.views.comparison import COMPARISON

    energy = {
        "kwh_price": kwh_price,
        "years": years,
        "utilisation": utilisation,
        "wall_factor": wall_factor or None,
    }
    outcome = compare_or_rank(runs, plan, price, devices, suite, metric_name, unit, rank_by, energy)
    if isinstance(outcome, Tender):
        deliver(TENDER.render(outcome, format_name), output)
        raise typer.Exit(0 if all(bid.rank and not bid.why_no_energy for bid in outcome.bids) else NOT_OK)
    deliver(COMPARISON.render(outcome, format_name, comparison_page), output)


def compare_or_rank(
    runs: list[Path],
    plan: Path | None,
    price: list[str] | None,
    devices: list[str] | None,
    suite: str | None,
    metric_name: str,
    unit: list[str] | None,
    rank_by: str | None,
    energy: Mapping[str, object],
) -> "RunComparison | Tender":
    """Check the options of `compare`, and return the comparison, or with a plan the ranking of the bids."""
    from trainmark.analysis.compare.across_runs import compare_runs
    from trainmark.analysis.compare.reweight import reweigh
    from trainmark.analysis.metrics.registry import RATE, find_metric
    from trainmark.plan.files import validation
    from trainmark.plan.files.references import metric_name as spelled
    from trainmark.plan.files.suite import load_suite
    from trainmark.plan.options.inspect_options import Units
    from trainmark.store.sharing.archive import read_run

    if spelled(metric_name) != RATE.name and (plan or suite):
        option = "--plan" if plan else "--suite"
        raise UserError(f"{option} works on scores, which are made of rates. Leave out {option} or --metric.")
    units = validation.from_options(Units, {"unit": unit or []}).unit
    if plan and units:
        raise UserError("--unit is for comparing two runs, and --plan ranks bids. Leave out one of them.")
    energy = {name: value for name, value in energy.items() if value is not None}
    if not plan and (rank_by is not None or energy):
        option = next(iter(energy), "rank_by").replace("_", "-")
        raise UserError(f"--{option} is for ranking bids. Add --plan FILE.")
    if rank_by is not None and suite:
        raise UserError("--suite weighs a score, and --rank-by ranks by one case. Leave out one of them.")
    if plan:
        return _rank(runs, plan, price or [], devices or [], suite, rank_by, energy)
    if len(runs) != 2 or price or devices:
        raise UserError("Give two runs, or give --plan FILE to rank any number of bids, with their prices.")
    first, second = map(read_run, runs)
    metric = find_metric(metric_name, manifests=[first.manifest, second.manifest])
    # This refuses runs that are not comparable, which new weights must not hide.
    comparison = compare_runs(first, second, metric=metric, units=units)
    if suite:
        weights = load_suite(suite)
        comparison = compare_runs(reweigh(first, weights), reweigh(second, weights), units=units)
    return comparison


def _energy_terms(
    given: Mapping[str, object], bids: int, has_prices: bool
) -> tuple["EnergyTerms | None", list[float]]:
    """Return the terms on which energy counts, if it does, and each bid's wall factor."""
    from trainmark.analysis.procurement.energy import EnergyTerms
    from trainmark.plan.files import validation
    from trainmark.plan.options.energy_options import EnergyOptions

    if not given:
        return None, [1.0] * bids
    if not (has_prices and {"kwh_price", "years"} <= given.keys()):
        raise UserError(
            "Energy is added to each bid's price. Give all of --kwh-price, --years, --price and --devices."
        )
    options = validation.from_options(EnergyOptions, given)
    factors = options.wall_factor * (bids if len(options.wall_factor) == 1 else 1)
    if len(factors) != bids:
        raise UserError(
            f"There are {bids} bids and {len(factors)} values of --wall-factor. "
            "Give one for all, or one for each."
        )
    return EnergyTerms(options.kwh_price, options.years, options.utilisation), factors


def _rank(
    paths: list[Path],
    plan_file: Path,
    prices: list[str],
    devices: list[str],
    weights: str | None,
    rank_by: str | None,
    energy: Mapping[str, object],
) -> "Tender":
    from trainmark.analysis.procurement.bids import Offer, rank_bids
    from trainmark.plan.files import validation
    from trainmark.plan.files.suite import load_suite
    from trainmark.plan.options.inspect_options import Prices
    from trainmark.plan.options.plan import Plan
    from trainmark.store.sharing.archive import named, opened
    from trainmark.store.worker_snapshot import worker_digest

    plan = validation.load(Plan, plan_file, "plan")
    terms = validation.from_options(Prices, {"price": prices, "devices": devices})
    if (terms.price or terms.devices) and not len(terms.price) == len(terms.devices) == len(paths):
        raise UserError(
            f"There are {len(paths)} bids, {len(terms.price)} prices "
            f"and {len(terms.devices)} numbers of devices. "
            "Give one of each for every bid, without thousands separators."
        )
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("A bid is given twice. Give each once.")
    energy_terms, factors = _energy_terms(energy, len(paths), has_prices=bool(terms.price))
    if plan.each_host and (rank_by is not None or energy_terms):
        raise UserError(
            f"{plan_file} tests each host on its own, which {'--kwh-price' if energy_terms else '--rank-by'} "
            "cannot rank. Use a plan without each_host."
        )
    offers = []
    for index, path in enumerate(paths):
        with opened(path) as folder:
            price, count = (terms.price[index], terms.devices[index]) if terms.price else (None, None)
            run = named(folder.read(), path)
            offers.append(Offer(run, worker_digest(folder.code), price, count, factors[index]))
    suite, other_weights = load_suite(plan.suite), load_suite(weights) if weights else None
    return rank_bids(plan, suite, other_weights, offers, worker_digest(), rank_by, energy_terms)
