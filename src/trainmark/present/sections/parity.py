"""Whether the frameworks compute the same: a section of a run report, and the result of `parity`."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis.parity import Parity
from trainmark.plan.files.site import DEFAULT_STACK
from trainmark.plan.options.types import GENERATED
from trainmark.present.document import Document, Items, Table, section
from trainmark.present.formats import View
from trainmark.present.sections.section import Section
from trainmark.store.records import FORMAT

_TITLE = "Parity with PyTorch"


@dataclass(frozen=True)
class ParityReport:
    passed: bool
    parity: list[Parity]
    missing: list[str]  # why each framework that was left out cannot run here
    format: int = FORMAT


def sentence(result: Parity) -> str:
    """Describe the parity check of one workload in one framework."""
    where = "" if result.stack == DEFAULT_STACK else f" (stack {result.stack})"
    where += "" if result.data == GENERATED else f" on {result.data}"
    where += f" with {result.params}" if result.params else ""
    if result.verdict != "passed":
        return f"{result.workload} in {result.framework}{where}: parity {result.verdict}: {result.reason}."
    worst = max(check.error for check in result.checks if check.precision == "fp64")
    return (
        f"{result.workload} in {result.framework}{where}: passed. {result.parameters:,} parameters; "
        f"first loss {result.first_loss:.6f} against {result.reference_first_loss:.6f}; "
        f"within {worst:.0e} in fp64."
    )


def _sentences(results: Sequence[Parity]) -> Items:
    return Items([sentence(result) for result in results])


def _checks(report: ParityReport) -> Table:
    rows = [
        [
            result.workload,
            result.framework,
            check.precision,
            check.stage,
            check.layer,
            f"{check.error:.1e}",
            f"{check.tolerance:.1e}",
            "ok" if check.error <= check.tolerance else "DEPARTS",
        ]
        for result in report.parity
        for check in result.checks
    ]
    return Table(
        ["workload", "framework", "precision", "check", "nearest to failing", "error", "allowed", "result"],
        rows,
    )


def _document(report: ParityReport) -> Document:
    return [
        *section(_TITLE, _sentences(report.parity)),
        *section("Checks", _checks(report)),
        *section("Left out", Items(report.missing)),
    ]


PARITY = View(_document, _checks)
SECTIONS = (Section(_TITLE, lambda report: [_sentences(report.parity)]),)
