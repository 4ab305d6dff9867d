"""What --forward-only does to a workload, and which options and cases do not suit inference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmark.errors import OptionError
from trainmark.plan import catalog
from trainmark.plan.cases import Axes
from trainmark.plan.catalog import Definition
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.strategies import DDP
from trainmark.plan.placement import Node
from trainmark.plan.selection import Selected
from trainmark.worker.protocol import is_file_name

_FORWARD = {
    "trains": False,
    "is_inference": True,
    "splits": None,
    "recomputes": False,
    "has_tensor_parallel_plan": False,
}


def as_planned(workload: Selected, plan: Plan) -> Selected:
    """Return the workload as the plan runs it: with --forward-only, a built-in model does not train."""
    if not (plan.forward_only and workload.definition.takes_forward_only):
        return workload
    return replace(workload, definition=workload.definition.model_copy(update=_FORWARD))


def _refusal(refused: Sequence[Selected], plan: Plan, has_others: bool) -> OptionError:
    names = [workload.name for workload in refused]
    takers = ", ".join(name for name, known in catalog.built_in().items() if known.takes_forward_only)
    if any(is_file_name(workload.definition.definition) for workload in refused):
        fix = "For inference in a workload file, set `trains = False` in its class."
    elif has_others and not plan.workloads:
        fix = f"Name some of those, or add --skip {','.join([*plan.skip, *names])}."
    else:
        fix = "Name only those."
    return OptionError(
        "forward_only",
        f"--forward-only cannot run {', '.join(names)}. It is for the built-in classifiers and transformers: "
        f"torchvision's classifiers, a Hugging Face config.json, {takers}. {fix}",
    )


def _training_options(plan: Plan) -> Iterator[str]:
    """Yield the options that are given, and that only training takes."""
    yield from (name for name in ("micro_batch", "keep_weights", "shard") if getattr(plan, name))
    yield from (name for name in ("tp", "pp", "ep", "recompute") if set(plan.values_of(name)) - {1, "none"})
    if any(strategy != DDP for strategy in plan.strategy):
        yield "strategy"
    if plan.shapes_links:
        yield "link_rate"


def require_possible(selected: Sequence[Selected], plan: Plan, *, has_loaded_files: bool) -> None:
    """Raise OptionError if --forward-only would leave a workload training, or an option needs training.

    A workload file that has not been loaded may have `trains = False`.
    """
    workloads = [as_planned(workload, plan) for workload in selected]
    refused = [
        workload
        for workload in workloads
        if not workload.definition.is_inference
        and (has_loaded_files or not is_file_name(workload.definition.definition))
    ]
    if plan.forward_only and refused:
        raise _refusal(refused, plan, has_others=len(refused) < len(workloads))
    inferring = [
        each.name for each in workloads if each.definition.is_inference and each.definition.has_model
    ]
    for key in ("epochs", "target_accuracy") if inferring else ():
        if getattr(plan, key):
            raise OptionError(key, f"{inferring[0]} does not train, so it reaches no accuracy. Leave it out.")
    if len(inferring) == len(workloads) and (option := next(_training_options(plan), None)):
        raise OptionError(
            option,
            f"--{option.replace('_', '-')} is for training. In inference each rank runs the whole model on "
            "its whole batch, and changes no weight. Leave that option out.",
        )


def why_too_large(axes: Axes, definition: Definition, node: Node, device: str) -> str | None:
    """Return why a large language model's weights alone do not fit where each process holds them all."""
    if not (axes.forward_only and definition.architecture and node.memory_bytes):
        return None
    model = definition.architecture.at_size(axes.size)
    parameters = replace(model, layers=axes.layers or model.layers).parameters
    needed = parameters * (2 if axes.precision in ("fp16", "bf16") else 4)
    room = node.memory_bytes // (min(axes.ranks * axes.copies, node.slots) if device == "cpu" else 1)
    if needed <= room:
        return None
    return (
        f"its weights alone take {needed / 2**30:,.1f} GiB in {axes.precision}, a rank has "
        f"{room / 2**30:,.1f} GiB, and --forward-only does not divide a model; cut it down with --layers"
    )
