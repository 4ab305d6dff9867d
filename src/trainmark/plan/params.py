"""Decides which params reach which workloads, and refuses those that would have no effect."""

import shlex
from collections.abc import Mapping, Sequence

from trainmark.errors import OptionError, UserError, suggest
from trainmark.plan.axes import param_axis
from trainmark.plan.cases import Axes, Case
from trainmark.plan.files.external_command import ExternalCommand
from trainmark.plan.files.param_reads import ParamReads, find_reads
from trainmark.plan.options.param_values import BUILT_IN
from trainmark.plan.options.plan import Plan
from trainmark.plan.selection import Selected
from trainmark.worker.params import convert, split_params
from trainmark.worker.protocol import BadInputError, is_file_name

_HOW_TO_READ = (
    'A workload file reads it with self.param("{name}", default), in the file or in a module beside it, '
    "and a command with {{{name}}}."
)


def _reads(workload: Selected) -> ParamReads:
    definition = workload.definition
    if definition.program:
        return ParamReads({name: [] for name in definition.program.param_names}, is_complete=True)
    return find_reads(definition.definition) if is_file_name(definition.definition) else ParamReads({}, True)


def values_of(workload: Selected, plan: Plan) -> dict[str, list[str]]:
    """Return a workload's values of each param. The plan's replace those of the suite's entry."""
    if not plan.param:
        return workload.entry.param
    reads = _reads(workload)
    return workload.entry.param | {name: given for name, given in plan.param.items() if reads.may_read(name)}


def _hint(name: str, reads: Sequence[ParamReads]) -> str:
    known = sorted({known for each in reads for known in each.defaults})
    return f"{suggest(name, known) if known else ''} {_HOW_TO_READ.format(name=name)}"


def _require_distinct(workload: str, name: str, texts: Sequence[str], default: object) -> None:
    """Raise OptionError if a value is not of the default's type, or if two are equal in that type."""
    seen: dict[object, str] = {}
    for text in texts:
        try:
            first = seen.setdefault(convert(name, text, default), text)
        except BadInputError as error:
            raise OptionError("param", f"{workload}: {error}") from error
        if first != text:
            raise OptionError(
                "param", f"{workload} reads {name}={first} and {name}={text} as the same value. Give one."
            )


def require_read(selected: Sequence[Selected], plan: Plan) -> None:
    """Raise UserError for a param that nothing reads, or for a value that its reader cannot take."""
    reads = {workload.name: _reads(workload) for workload in selected if plan.param or workload.entry.param}
    for name in plan.param:
        if not any(each.may_read(name) for each in reads.values()):
            hint = _hint(name, list(reads.values()))
            raise OptionError("param", f"None of these workloads reads the param {name}.{hint}")
    for workload in (workload for workload in selected if workload.name in reads):
        own = reads[workload.name]
        for name, texts in values_of(workload, plan).items():
            if not own.may_read(name):
                raise UserError(
                    f"The suite gives {workload.name} the param {name}, which it does not read."
                    + _hint(name, [own])
                )
            for default in own.defaults.get(name, []):
                _require_distinct(workload.name, name, texts, default)


def placeholder_values(axes: Axes, device: str, seed: int, hosts: str = "") -> dict[str, object]:
    """Return the values that `ExternalCommand.words` needs for a case."""
    return {**vars(axes), "hosts": hosts, "device": device, "seed": seed}


def why_unmapped(workload: str, program: ExternalCommand, values: Mapping[str, object]) -> str | None:
    """Return why a command's `map` cannot serve a value that may depend on the hosts, if it cannot.

    Raise UserError for a precision or a param, which the user chose.
    """
    known = {name: str(values[name]) for name in BUILT_IN} | split_params(str(values["params"]))
    for name, words in program.map.items():
        if name not in known:
            raise UserError(
                f"{workload} needs a value for {{{name}}}. Give --param {name}={next(iter(words))}, "
                "or set it under `param` in the suite."
            )
        if known[name] not in words:
            reason = f"`map.{name}` has no words for {known[name]}, only for {', '.join(words)}"
            if name in BUILT_IN and name != "precision":
                return f"its {reason}"
            raise UserError(f'{workload}: {reason}. Add them, or "" for none, or give another value.')
    return None


def require_distinct_commands(cases: Sequence[Case], device: str, seed: int) -> None:
    """Raise UserError if a command's `map` turns two compared values into the same words."""
    seen: dict[tuple[object, ...], Case] = {}
    for case in cases:
        if case.unsupported or not ((program := case.definition.program) and program.map):
            continue
        mapped = {name if name in BUILT_IN else param_axis(name) for name in program.map}
        if not program.starts_ranks or program.takes("hosts"):
            mapped.discard("ranks")  # the ranks differ whatever the words are
        words = program.words(placeholder_values(case.axes, device, seed))
        others = tuple(pair for pair in case.varied.items() if pair[0] not in mapped)
        first = seen.setdefault((case.workload, case.axes.host, others, *words), case)
        if first is not case:
            raise UserError(
                f"{first.id} and {case.id} would both run `{shlex.join(words)}`, so they would compare "
                "nothing. Give their values different words in `map`, or leave one out."
            )
