"""Finds the cases that cannot run, where the plan alone shows that."""

from trainmark.plan.cases import Axes
from trainmark.plan.catalog import Definition
from trainmark.plan.options import frameworks
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.strategies import DDP, StrategyChoice
from trainmark.plan.placement import Node
from trainmark.worker.protocol import FP8

_HOOK_LAYERS = ("layerwise", "priority", "priority-dense")


def _why_not_compiled(axes: Axes, strategy: StrategyChoice) -> str | None:
    if axes.tuning == "compiled" and axes.ranks > 1 and strategy.definition in _HOOK_LAYERS:
        return f"{strategy.definition} works through hooks on each layer, which compiling would fuse away"
    return None


def _why_not_split(axes: Axes, definition: Definition) -> str | None:
    if axes.micro_batch and axes.framework != TORCH:
        return "--micro-batch works only with PyTorch"
    if axes.micro_batch and not definition.splits:
        return "its step cannot be cut into micro-batches; leave out --micro-batch"
    return None


def _why_not_fp8(axes: Axes, definition: Definition) -> str | None:
    if axes.precision != FP8 or definition.program:
        return None
    if not definition.takes_fp8:
        return "only the large language models and matmul take fp8"
    return None if axes.framework == TORCH else "fp8 needs --framework torch"


def _why_no_layout(axes: Axes, definition: Definition) -> str | None:
    model = definition.architecture
    if model and axes.framework != TORCH:
        return "a large language model needs --framework torch"
    if model and model.window and axes.sequence > model.window:
        return (
            f"its attention slides over a window of {model.window:,} tokens, which trainmark does not build; "
            f"give a --sequence of at most {model.window}"
        )
    if axes.shard and axes.copies > 1:
        return "a case with a layout runs as one copy; leave out --copies"
    return None


def _why_no_inference(axes: Axes, definition: Definition) -> str | None:
    if not (definition.is_inference and definition.has_model):
        return None
    if axes.framework != TORCH:
        return "inference needs --framework torch"
    if axes.tuning == "max":
        return "--tuning max checks its techniques by training losses, which inference lacks; use compiled"
    return "fp8 is applied only to training" if axes.precision == FP8 else None


def why_not_on_host(definition: Definition, node: Node, device: str) -> str | None:
    """Return why a probe of the links inside a host has nothing to measure on this one, or None."""
    if definition.spans_devices and device != "cuda":
        return f"it copies between NVIDIA or AMD GPUs, and this run's device is {device}"
    if node.slots > 1 or not (definition.spans_devices or definition.joins_ranks):
        return None
    what = "core" if device == "cpu" else "device"
    has = "has only one" if node.capacity == 1 else "is given only one by the host list or --ranks-per-node"
    return f"it needs two {what}s in one host, and {node.name} {has}"


def why_unsupported(axes: Axes, definition: Definition, strategy: StrategyChoice) -> str | None:
    """Return why a workload cannot run with these values on its axes, or None."""
    return (
        _why_no_inference(axes, definition)
        or _why_no_layout(axes, definition)
        or _why_not_fp8(axes, definition)
        or _why_not_compiled(axes, strategy)
        or _why_not_split(axes, definition)
        or frameworks.why_not(
            axes.framework, has_own_strategy=axes.ranks > 1 and strategy != DDP, values=vars(axes)
        )
    )
