"""The last sections of a run report: a model's arrays, each case's evidence, and the machine."""

import collections
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainmark.analysis.acceptance.faults import UNCLEAR, CaseFault
from trainmark.analysis.expectation import LOW
from trainmark.analysis.report import Report
from trainmark.analysis.results import CaseResult
from trainmark.plan.options.hostlist import fold
from trainmark.present.document import Items, Table, Verbatim, count, number, span
from trainmark.present.html.blocks import Fold, Folds, Part, Picture, Pictures, titled
from trainmark.present.sections.external import observations_table, status_of
from trainmark.present.sections.failures import first_steps
from trainmark.present.sections.section import Section
from trainmark.present.views.inspection import arrays, predictions, shape
from trainmark.store.artifacts.excerpts import Excerpts, LogExcerpt, Pictured
from trainmark.worker.facts import Host
from trainmark.worker.status import Status

_CLAIMS = ("precision", "device", "trained", "counted", "distributed", "link", "compiled", "losses", "input")
_MAX_OPEN_PICTURES = 24
MAX_FLEET_FOLDS = 2000


def _pairs(facts: Mapping[str, Any]) -> str:
    def show(value: Any) -> str:
        return (
            number(value)
            if isinstance(value, float)
            else {True: "yes", False: "no"}[value]
            if isinstance(value, bool)
            else str(value)
        )

    return "; ".join(
        f"{name.replace('_', ' ')} {show(value)}"
        for name, value in facts.items()
        if value not in (None, [], {})
    )


def _trained_weights(part: Mapping[str, Any]) -> dict[str, int]:
    return {"weights that trained": part["gradients"]["trained"]} if part["gradients"] else {}


def _facts(claim: str, check: Mapping[str, Any]) -> str:
    if claim == "precision":
        share = f"{check['share']:.0%} of the arithmetic was {check['asked']}"
        return f"{share}, emulated" if check["emulated"] else share
    if claim == "device":
        return f"{check['share']:.0%} of the arithmetic ran on {', '.join(check['models'])}"
    if claim == "trained":
        shown = ("parameters", "timed_updates", "skipped_updates", "first_loss", "last_loss")
        return " ".join(
            f"{part['name']}: {_pairs({**{name: part[name] for name in shown}, **_trained_weights(part)})}."
            for part in check["parts"]
        )
    if claim == "losses":
        return (
            f"{len(check['eager_losses'])} losses were within {number(check['tolerance'])} of the eager ones"
        )
    if claim == "distributed":
        return _pairs({"processes": len(check["members"]), "parameters equal": check["parameters_equal"]})
    return _pairs({name: value for name, value in check.items() if name not in ("result", "reason")})


def _evidence(evidence: Mapping[str, Any]) -> Iterator[list[str]]:
    if command := evidence.get("command"):
        yield ["command", shlex.join(command)]
    for claim in _CLAIMS:
        if (check := evidence.get(claim)) and check["result"] != "not applicable":
            yield [claim, f"{check['result']}: {check['reason'] or _facts(claim, check)}"]
    if window := evidence.get("window"):
        yield [
            "window",
            f"{window['steps']:,} steps in {number(window['seconds'])} s, "
            f"after {window['warmup_steps']} to warm up"
            + (f", in {window['slices']} slices" if window["slices"] else ""),
        ]
    yield from (
        [name, _pairs(evidence[name])] for name in ("applied", "details", "strategy") if evidence.get(name)
    )


def _content(report: Report, case: CaseResult, stack: str, log: LogExcerpt | None) -> list[Part]:
    where = {"hosts": fold(set(case.hosts)), "threads": case.threads, "kernels": case.kernels}
    steps = first_steps(report, case, log)
    rounds = [
        [
            result.round,
            number(result.rate),
            result.reason or ("slow outlier" if result.round in case.slow_rounds else result.status),
        ]
        for result in case.rounds
    ]
    return [
        *([case.reason] if case.reason else []),
        *steps,
        *titled("The end of its log", [Verbatim(log.tail) if log and log.tail else None]),
        *titled("Evidence", [Table(["", ""], list(_evidence(case.evidence)))]),
        *titled("Stack", [". ".join(filter(None, (stack, _pairs(where) if case.hosts else "")))]),
        *titled("Rounds", [Table([">round", f">{case.unit}", ""], rounds)]),
        *titled("What its output says", [observations_table([case])]),
        *titled("To repeat it", [Verbatim(case.command) if case.command and not steps else None]),
    ]


def _rate(case: CaseResult) -> str:
    if not case.rate:
        return ""
    interval = "" if case.rate.low is None else f" ({span(case.rate.low, case.rate.high)})"
    return f"{number(case.rate.value)} {case.unit}{interval}"


def _verdict(case: CaseResult, faults: Sequence[CaseFault], is_on_bad_host: bool) -> tuple[str, str]:
    """Return a case's status and its tone. A case that passed verification can still show a fault."""
    status = status_of(case)
    if case.status != Status.OK:
        tones: dict[str, str] = {Status.PENDING: "", Status.UNSUPPORTED: "warn"}
        return status, tones.get(case.status, "bad")
    if kinds := [fault.kind for fault in faults if fault.kind != UNCLEAR]:
        return status.replace(Status.OK, kinds[0], 1), "bad"
    if faults:
        return status.replace(Status.OK, "may be slow", 1), "warn"
    if is_on_bad_host:
        return f"{status}, on a bad host", "warn"
    if case.expectation and case.expectation.verdict == LOW:
        return f"{status}, below the healthy range", "warn"
    return status, "good"


def case_folds(report: Report, logs: Mapping[str, LogExcerpt]) -> Folds:
    """Return a fold for each case. Those that went wrong come first."""
    stacks = {stack.stack: f"{stack.stack}: {_pairs(stack.versions)}" for stack in report.stacks}
    of_jobs = {
        (job.job, stack.stack): f"{stack.stack}: {_pairs(stack.versions)}"
        for job in report.jobs
        for stack in job.stacks
    }
    faulty = {host.name for host in report.fleet.hosts if host.faults} if report.fleet else set()
    faults = collections.defaultdict(list)
    for fault in report.fleet.found if report.fleet else ():
        if isinstance(fault, CaseFault) and not fault.has_failed:
            faults[fault.case].append(fault)

    def order(case: CaseResult) -> tuple[bool, ...]:
        is_unsupported = case.status == Status.UNSUPPORTED
        has_failed = not (is_unsupported or case.status in (Status.OK, Status.PENDING))
        return not has_failed, case.id not in faults, case.axes.host not in faulty, not is_unsupported

    folds = []
    for case in sorted(report.cases, key=order)[: MAX_FLEET_FOLDS if report.fleet else None]:
        found = faults.get(case.id, [])
        status, tone = _verdict(case, found, case.axes.host in faulty)
        stack = of_jobs.get((case.job or "", case.ran_in)) or stacks.get(case.ran_in, case.ran_in)
        content: list[Part] = [Items([fault.text for fault in found])] if found else []
        content += _content(report, case, stack, logs.get(case.id))
        folds.append(Fold([case.id, _rate(case), status], content, tone, prints=False))
    return Folds(folds)


def _model_parts(model: Pictured) -> list[Part]:
    inspection = model.inspection
    pictures = [
        Picture(
            array.name if kind != "activation" else f"output of {array.name}",
            f"{shape(array)}; mean {array.mean:.2g}, spread {array.spread:.2g}",
            model.pictures.get(array.picture, b""),
            array.histogram,
        )
        for kind, array in arrays(inspection)
    ]
    note = f"{inspection.case}. Red is above zero and blue below."
    if inspection.image:
        note += f" Outputs are for {inspection.image}."
    parts: list[Part] = [note, predictions(inspection), Pictures(pictures[:_MAX_OPEN_PICTURES])]
    if rest := pictures[_MAX_OPEN_PICTURES:]:
        parts.append(Folds([Fold([f"All {len(pictures)} arrays", ""], [Pictures(rest)])]))
    return parts


def _models(report: Report, excerpts: Excerpts) -> list[Part]:
    return [part for model in excerpts.models for part in _model_parts(model)]


def _every_case(report: Report, excerpts: Excerpts) -> list[Part]:
    if not report.cases:
        return []
    folds, sentence = case_folds(report, excerpts.logs), "Open a case to see its evidence, stack and rounds."
    if len(folds.folds) < len(report.cases):
        sentence += (
            f" These are {len(folds.folds):,} of {len(report.cases):,} cases, with those that went wrong and "
            "those of bad hosts first. The JSON and CSV reports have all."
        )
    return [sentence, folds]


def _host_rows(host: Host, of_job: str = "") -> list[list[str]]:
    cores, memory = count(host.usable_cores, "usable core"), number(host.memory_bytes / 2**30)
    return [
        [f"host{of_job}", f"{host.name}, {host.system}"],
        ["processor", f"{host.cpu_model}, {cores}, {memory} GB"],
        *(
            ["accelerator", card.model + f", driver {card.driver}" * bool(card.driver)]
            for card in host.cards[:1]
        ),
    ]


def _machine(report: Report) -> Table:
    if report.platform is None:
        return Table([], [])
    rows = [
        row for job in report.jobs if job.platform for row in _host_rows(job.platform.host, f" of {job.job}")
    ]
    rows = rows or _host_rows(report.platform.host)
    return Table(["", ""], [*rows, ["run", report.run], ["trainmark", report.trainmark]])


SECTIONS = (
    Section("Inside the trained model", page_extras=_models, runs="all"),
    Section("Every case", page_extras=_every_case, runs="all"),
    Section("The machine", lambda report: [_machine(report)], runs="all"),
)
