"""Refuses a run whose layout options would do nothing, or none of whose models fits."""

from collections.abc import Sequence

from trainmark.errors import OptionError, UserError
from trainmark.plan import inference
from trainmark.plan.axes import AXES
from trainmark.plan.cases import Case
from trainmark.plan.llm.layouts import has_layout
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.strategies import DDP
from trainmark.plan.selection import Selected
from trainmark.worker.protocol import is_file_name

_LARGE_MODELS = "the large language models, such as llama8b or a config.json"
_TAKEN_BY = {
    "tp": f"{_LARGE_MODELS}, and a workload file that declares a tensor-parallel plan",
    "pp": _LARGE_MODELS,
    "ep": "the large language models that have experts, such as moe30b",
    "shard": "the workloads that train",
    "sequence": _LARGE_MODELS,
    "recompute": "workload files and the built-in models that are made of blocks, such as llama8b and gpt",
}


def require_options_used(selected: Sequence[Selected], plan: Plan, *, has_loaded_files: bool) -> None:
    """Raise OptionError for an option of layouts that none of the workloads takes.

    A workload file that has not been loaded may have a tensor-parallel plan.
    """
    inference.require_possible(selected, plan, has_loaded_files=has_loaded_files)
    definitions = [workload.definition for workload in selected]
    may_have_plan = not has_loaded_files and any(is_file_name(each.definition) for each in definitions)
    for name, takers in _TAKEN_BY.items():
        is_asked = any(value not in (1, "none") for value in plan.values_of(name))
        if (
            is_asked
            and not any(map(AXES[name].applies, definitions))
            and not (name == "tp" and may_have_plan)
        ):
            raise OptionError(name, f"None of these workloads takes --{name}. It is for {takers}.")
    if plan.layers and not any(definition.architecture for definition in definitions):
        raise OptionError("layers", f"None of these workloads takes --layers. It is for {_LARGE_MODELS}.")
    layouts = [has_layout(definition, plan) for definition in definitions if definition.trains]
    if layouts and all(layouts) and any(strategy != DDP for strategy in plan.strategy):
        raise OptionError(
            "strategy",
            "These workloads have a layout, which takes the place of --strategy. Leave that out. "
            "--shard 1 keeps whole replicas as ddp does, and a larger value is FSDP.",
        )


def too_large(cases: Sequence[Case]) -> list[str]:
    """Return a sentence for each case that does not fit in memory."""
    return [f"{case.id} does not fit: {case.unsupported}." for case in cases if case.is_too_large]


def require_one_that_fits(cases: Sequence[Case]) -> None:
    """Raise UserError if no case is left to run, because its model does not fit."""
    if (sentences := too_large(cases)) and all(case.unsupported for case in cases):
        raise UserError("\n".join(["Nothing is left to run.", *sentences]))
