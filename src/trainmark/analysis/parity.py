"""Checks that a framework computes what PyTorch does, and names the first layer that differs."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from trainmark.plan.cases import Case
from trainmark.plan.options.frameworks import TORCH
from trainmark.store.records import ParityEvidence
from trainmark.worker.protocol import PARITY_STAGES, Distance

# An array may be this far off, or so many times as far as rounding alone has moved PyTorch's by then.
MIN_TOLERANCE, TIMES_ROUNDING = {"fp32": 2e-5, "fp64": 1e-9}, {"fp32": 20, "fp64": 1000}
MAX_FP64_TOLERANCE = 1e-3  # a network that rounding moves further cannot be shown to be the same
# One ReLU whose input rounds to the other side of zero moves every gradient before it.
FP32_GRADIENT_TOLERANCE = 0.2


@dataclass(frozen=True)
class Margin:
    """The error of one array against PyTorch's, and the error that is allowed."""

    precision: str
    stage: str
    layer: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class Parity:
    """The result of comparing one workload in another framework with PyTorch."""

    workload: str
    framework: str
    stack: str
    data: str
    size: str
    batch: int
    verdict: str  # "passed", "failed" or "not measured"
    reason: str | None
    departure: Margin | None = None  # the first
    parameters: int | None = None
    reference_parameters: int | None = None
    first_loss: float | None = None
    reference_first_loss: float | None = None
    checks: list[Margin] = field(default_factory=list)  # for each precision and stage, the nearest to failing
    params: str = ""  # the values of --param, which may change the network


def _margins(distances: Sequence[Distance]) -> Iterator[Margin]:
    """Yield each array's error and tolerance, in the order of computation.

    One array's rounding error can be small by chance, so the tolerance uses the largest so far.
    """
    rounding: dict[tuple[str, str], float] = collections.defaultdict(float)
    for distance in sorted(distances, key=lambda distance: PARITY_STAGES.index(distance.stage)):
        key = distance.precision, "forward" if distance.stage == "losses" else distance.stage
        rounding[key] = max(rounding[key], distance.rounding)
        tolerance = max(MIN_TOLERANCE[distance.precision], TIMES_ROUNDING[distance.precision] * rounding[key])
        if distance.precision == "fp64":
            tolerance = min(tolerance, MAX_FP64_TOLERANCE)
        elif distance.stage == "gradients":
            tolerance = max(tolerance, FP32_GRADIENT_TOLERANCE)
        yield Margin(distance.precision, distance.stage, distance.layer, distance.error, tolerance)


def _explain(margin: Margin) -> str:
    what = {
        "input": f"the prepared {margin.layer}",
        "forward": f"the output of the layer {margin.layer}",
        "statistics": f"the running statistic {margin.layer}",
        "gradients": f"the gradient of {margin.layer}",
        "updates": f"the optimizer's change of {margin.layer}",
        "losses": f"the loss of {margin.layer}",
        "evaluation": f"the output in evaluation mode {margin.layer}",
    }[margin.stage]
    problem = (
        "is missing, not finite, or of another shape"
        if margin.error > 1e100
        else f"is off by {margin.error:.1e}"
    )
    return (
        f"{what} departs first: in {margin.precision} it {problem}, where {margin.tolerance:.1e} is allowed"
    )


def judge(evidence: ParityEvidence) -> Parity:
    """Return the parity verdict for the recorded differences from PyTorch."""
    head = evidence.workload, evidence.framework, evidence.stack, evidence.data, evidence.size, evidence.batch
    measured, reference = evidence.distances, evidence.reference
    if not (measured and reference and measured.arrays):
        return Parity(*head, "not measured", evidence.error or "there is no evidence", params=evidence.params)
    margins = list(_margins(measured.arrays))
    departure = next((margin for margin in margins if not margin.error <= margin.tolerance), None)
    reason = _explain(departure) if departure else None
    if measured.parameters != reference.parameters:
        reason = f"it trains {measured.parameters:,} parameters, and PyTorch {reference.parameters:,}"
    elif reference.first_loss is None:
        reason = "the loss is not finite in PyTorch itself"
    by_share = sorted(margins, key=lambda margin: margin.error / margin.tolerance)
    nearest = {(margin.precision, PARITY_STAGES.index(margin.stage)): margin for margin in by_share}
    return Parity(
        *head,
        "failed" if reason else "passed",
        reason,
        departure,
        measured.parameters,
        reference.parameters,
        measured.first_loss,
        reference.first_loss,
        [nearest[key] for key in sorted(nearest)],
        evidence.params,
    )


def verdict_for(cases: Sequence[Case], parities: Sequence[Parity]) -> str:
    """Return the worst parity verdict among the cases that do not run in PyTorch."""
    known = {
        (parity.workload, parity.framework, parity.stack, parity.data, parity.params): parity.verdict
        for parity in parities
    }
    verdicts = {
        known.get(
            (case.workload, case.axes.framework, case.axes.stack, case.axes.data, case.axes.params),
            "not measured",
        )
        for case in cases
        if case.axes.framework != TORCH
    }
    return next((verdict for verdict in ("failed", "not measured") if verdict in verdicts), "passed")
