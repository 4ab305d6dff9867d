"""`trainmark.load`, `trainmark.compare` and `trainmark.check`, which only read runs."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import overload

from trainmark.analysis.procurement.bids import Tender
from trainmark.analysis.regression.references import load_checked_references
from trainmark.cli.results.check import judge
from trainmark.cli.results.compare import compare_or_rank
from trainmark.cli.results.report import read_report
from trainmark.errors import UserError
from trainmark.library.arguments import PathLike, Values, as_options, as_path, naming_keywords, optional_path
from trainmark.library.results import CheckResult, CompareResult, RankingResult, RunResult
from trainmark.library.running import RUN_KEYWORDS
from trainmark.plan.files.validation import as_list

RunLike = RunResult | PathLike


def _suite(suite: PathLike | None) -> str | None:
    """Return a suite's name, or the path of its file as it was written."""
    if suite is None or (isinstance(suite, str) and suite.strip()):
        return suite
    return str(as_path("suite", suite).absolute())


def _path_of(name: str, run: RunLike) -> Path:
    if not isinstance(run, RunResult):
        return as_path(name, run)
    if run.weights:
        raise UserError(
            f"This result was loaded with the weights of {run.weights}, and the run would be read again "
            "without them. Give its `.run` instead. `compare` has its own keyword `suite`."
        )
    return Path(run.run)


def load(run: PathLike, *, suite: PathLike | None = None) -> RunResult:
    """Return the results of a run folder, finished or not, of an archive, or of a folder of several jobs.

    With `suite`, a name or a file, the score has that suite's weights. Bad input raises UserError.
    """
    with naming_keywords(RUN_KEYWORDS):
        weights = _suite(suite)
        return RunResult(**vars(read_report(as_path("run", run), weights)), weights=weights)


@overload
def compare(
    first: RunLike,
    second: RunLike,
    /,
    *,
    metric: str = ...,
    unit: Values[str] | None = ...,
    suite: PathLike | None = ...,
) -> CompareResult: ...


@overload
def compare(
    *runs: RunLike,
    plan: PathLike,
    suite: PathLike | None = ...,
    price: Iterable[float] | None = ...,
    devices: Iterable[int] | None = ...,
    rank_by: str | None = ...,
    kwh_price: float | None = ...,
    years: float | None = ...,
    utilisation: float | None = ...,
    wall_factor: Values[float] | None = ...,
) -> RankingResult: ...


def compare(
    *runs: RunLike,
    metric: str = "rate",
    unit: Values[str] | None = None,
    suite: PathLike | None = None,
    plan: PathLike | None = None,
    price: Iterable[float] | None = None,
    devices: Iterable[int] | None = None,
    rank_by: str | None = None,
    kwh_price: float | None = None,
    years: float | None = None,
    utilisation: float | None = None,
    wall_factor: Values[float] | None = None,
) -> CompareResult | RankingResult:
    """Compare two runs, the baseline first. With `plan`, rank any number of runs as bids on that plan.

    A run is a result or a path, and is read from its folder or archive as that is now. Each keyword is the
    option of `trainmark compare` with that name. Bad input and runs that are not comparable raise UserError.
    """
    with naming_keywords(RUN_KEYWORDS.union(inspect.signature(compare).parameters)):
        if not runs:
            raise UserError("No run is given. Give two, the baseline first.")
        listed = as_options({"unit": unit, "price": price, "devices": devices})
        lists = {name: as_list(value) for name, value in listed.items()}
        energy = {"kwh_price": kwh_price, "years": years, "utilisation": utilisation}
        outcome = compare_or_rank(
            [_path_of("runs", run) for run in runs],
            optional_path("plan", plan),
            lists.get("price"),
            lists.get("devices"),
            _suite(suite),
            str(metric),
            lists.get("unit"),
            None if rank_by is None else str(rank_by),
            as_options({**energy, "wall_factor": wall_factor}),
        )
    return RankingResult(**vars(outcome)) if isinstance(outcome, Tender) else CompareResult(**vars(outcome))


def check(run: RunLike, reference: PathLike, *, junit: PathLike | None = None) -> CheckResult:
    """Check a run, which is a result or a path, against a reference file. `junit` also writes JUnit XML.

    A miss does not raise: the result is true only if the check passed. Bad input raises UserError.
    """
    with naming_keywords(RUN_KEYWORDS):
        path, junit_file = _path_of("run", run), optional_path("junit", junit)
        references = load_checked_references(as_path("reference", reference))
        return CheckResult(**vars(judge(path, references, junit_file)))
