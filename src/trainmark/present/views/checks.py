"""The output of `check`: a run compared with its references."""

import collections
from xml.etree import ElementTree

from trainmark.analysis.finding import CANNOT_TELL
from trainmark.analysis.metrics.registry import RATE
from trainmark.analysis.regression.references import Outcome, Verdict
from trainmark.present.document import Document, Table, Toned, caveats, marked, number, plain, span
from trainmark.present.formats import View

_COUNTED = {"pass": "passed", "miss": "missed", "error": "in error"}


def _is_of_other_metric(outcome: Outcome) -> bool:
    return outcome.metric not in (None, RATE.name)


def _label(outcome: Outcome) -> str:
    """Return the case, followed by the metric unless that is the rate."""
    return f"{outcome.case} {outcome.metric}" if _is_of_other_metric(outcome) else outcome.case


def _document(verdict: Verdict) -> Document:
    counts = collections.Counter(outcome.result for outcome in verdict.checks)
    rows = [
        [
            f"{outcome.job}: {_label(outcome)}" if outcome.job else _label(outcome),
            outcome.host,
            marked(
                outcome.result + (", unclear" if outcome.unclear else ""), outcome.verified, outcome.cut_short
            ),
            number(outcome.value),
            span(outcome.value_low, outcome.value_high),
            number(outcome.reference),
            number(outcome.low),
            number(outcome.high),
            outcome.unit,
            outcome.reason,
        ]
        for outcome in verdict.checks
    ]
    summary = ", ".join(f"{amount:,} {_COUNTED.get(name, name)}" for name, amount in counts.items())
    host = "host" if any(outcome.host for outcome in verdict.checks) else ""
    unclear = sum(outcome.unclear for outcome in verdict.checks)
    doubt = (
        f" {CANNOT_TELL} whether {unclear} of these would repeat: "
        "a value is marked unclear if its interval crosses a bound, or if it has none."
    )
    header = [
        "case",
        host,
        "result",
        ">value",
        "95% interval",
        ">reference",
        ">lowest allowed",
        ">highest allowed",
        "unit",
        "",
    ]
    return [
        Table(header, rows),
        Toned(
            f"{'PASSED' if verdict.passed else 'FAILED'}: {summary}.{doubt if unclear else ''}",
            "good" if verdict.passed else "bad",
        ),
    ]


def _sheet(verdict: Verdict) -> Table:
    header = ["case", "host", "result", "reason", "value", "unit", "reference", "low", "high"]
    rows = [
        [*(getattr(outcome, name) for name in header), caveats(outcome.verified, outcome.cut_short)]
        for outcome in verdict.checks
    ]
    last = ["metric"] if any(map(_is_of_other_metric, verdict.checks)) else []
    last += ["value_low", "value_high", "unclear"]
    last += ["job"] if any(outcome.job for outcome in verdict.checks) else []
    rows = [
        [*row, *(getattr(outcome, name) for name in last)]
        for row, outcome in zip(rows, verdict.checks, strict=True)
    ]
    return Table([*header, "remark", *last], rows)


def as_junit(verdict: Verdict) -> str:
    """Return a check as JUnit XML, with a test case for each outcome."""
    tags = {"miss": "failure", "error": "error", "unchecked": "skipped"}
    counts = collections.Counter(outcome.result for outcome in verdict.checks)
    totals = {
        "tests": len(verdict.checks),
        "failures": counts["miss"],
        "errors": counts["error"],
        "skipped": counts["unchecked"],
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {"name": "trainmark", **{k: str(n) for k, n in totals.items()}}
    )
    for outcome in verdict.checks:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=plain(outcome.job or outcome.host or "trainmark"),
            name=plain(_label(outcome)),
        )
        if outcome.result in tags:
            ElementTree.SubElement(case, tags[outcome.result], message=plain(outcome.reason))
        figures = f"{number(outcome.value)} {outcome.unit}; reference {number(outcome.reference)}, "
        figures += f"from {number(outcome.low)} to {number(outcome.high)}"
        figures += "; the rounds cannot tell whether this result would repeat" if outcome.unclear else ""
        ElementTree.SubElement(case, "system-out").text = plain(
            marked(figures, outcome.verified, outcome.cut_short)
        )
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


VERDICT = View(_document, _sheet)
