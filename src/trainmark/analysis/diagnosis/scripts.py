"""Says what the rate of a script counts, and what it rests on."""

from collections.abc import Iterator, Sequence

from trainmark.analysis.script_checks import describe_precisions, evidence_of
from trainmark.plan.axes import LOOP_AXES
from trainmark.plan.cases import Case
from trainmark.plan.options.plan import Plan
from trainmark.store.records import Trial
from trainmark.worker.protocol import Measurement


def _what_a_step_is(case: Case, first: Measurement) -> str:
    evidence, program = evidence_of(first), case.definition.program
    passes = f"{evidence.backward_passes:.3g} backward passes" if evidence.backward_passes > 1 else None
    if program and program.items_per_step:
        items = f"{evidence.items_per_step:,} {case.definition.unit}"
        return (
            f"The rate takes your word that a step holds {items}"
            + (" on each rank" if case.axes.ranks > 1 else "")
            + (f", over its {passes}." if passes else ".")
        )
    return (
        "The rate counts optimizer steps, whatever their size"
        + (f"; each has {passes}" if passes else "")
        + ". Give --items-per-step to count samples or tokens."
    )


def _ignored_options(case: Case, plan: Plan) -> list[str]:
    program, names = case.definition.program, ["micro_batch", "cold", *LOOP_AXES]
    names += [] if program and program.takes("batch") else ["batch", "global_batch"]
    return [f"--{name.replace('_', '-')}" for name in names if getattr(plan, name)]


def findings(case: Case, trials: Sequence[Trial], plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the kind and the message of each finding on a case that is ok, if it is a script's."""
    if not case.definition.is_script:
        return
    first = trials[-1].measurements[0]
    yield "script steps", _what_a_step_is(case, first)
    if len(first.parts) > 1:
        others = ", ".join(
            f"{part.timed_updates / first.window.steps:.2g} by {part.name}" for part in first.parts[1:]
        )
        yield "optimizers", f"A step is one update by {first.parts[0].name}. For each, there are {others}."
    if not case.axes.precision:
        yield (
            "precision",
            f"The script's arithmetic ran {describe_precisions(trials[-1].measurements)}. "
            "Give --precision to have that checked.",
        )
    for field, what in (("evaluations", "called eval() on a module"), ("saves", "called torch.save")):
        with_calls = sum(
            any(getattr(evidence_of(rank), field) for rank in trial.measurements) for trial in trials
        )
        if with_calls:
            rounds = "" if len(trials) == 1 else f" of {with_calls} of {len(trials)} rounds"
            yield (
                "script pauses",
                f"The script {what} in the timed window{rounds}. The rate includes that work.",
            )
    if options := _ignored_options(case, plan):
        yield "ignored", f"A script runs as its own arguments say, so {', '.join(options)} did not reach it."
