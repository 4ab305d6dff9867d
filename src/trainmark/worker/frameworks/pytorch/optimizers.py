"""Makes a part's optimizer and its learning-rate schedule, and refuses those that a trial cannot step."""

from __future__ import annotations

import dataclasses
import inspect
import re
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...protocol import BadInputError, UnsupportedError
from ...workload import SGD, Adam, Part
from . import compat


def _from_recipe(part: Part, recipe: SGD | Adam, weights: list[Tensor], kind: str, tuning: str) -> Optimizer:
    name = type(recipe).__name__
    options: dict[str, Any] = dataclasses.asdict(recipe)
    sparse = any(getattr(module, "sparse", False) is True for module in part.module.modules())
    if compat.has_fused(name, kind, weights) and not sparse and tuning != "plain":
        options["fused"] = True
    optimizer: Optimizer = getattr(torch.optim, name)(weights, **options)
    if isinstance(recipe, SGD) and recipe.momentum and options.get("fused"):
        # Fused SGD leaves new momentum buffers uninitialised when a loss scaler skips its first step.
        for weight in weights:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def _needs_argument(step: Any) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)


def _require_the_parts_weights(part: Part, optimizer: Optimizer) -> None:
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if held - {id(weight) for weight in part.module.parameters()}:
        raise BadInputError(
            "the optimizer holds weights that are not its Part's. Sharding replaces a module's weights, so "
            "use those that the function is given, or call module.parameters() inside the function"
        )
    for name, weight in part.module.named_parameters():
        if weight.requires_grad and id(weight) not in held:
            raise BadInputError(
                f"the optimizer lacks the trainable weight {name}; add it to a parameter group, "
                "or freeze it with requires_grad_(False)"
            )


def make_optimizer(part: Part, weights: list[Tensor], kind: str, tuning: str) -> Optimizer:
    """Return the part's PyTorch optimizer.

    A recipe's is fused where that is possible and the tuning is not `plain`. Any other is left as it is made.
    """
    if isinstance(part.optimizer, (SGD, Adam)):
        return _from_recipe(part, part.optimizer, weights, kind, tuning)
    optimizer: object = part.optimizer(list(weights))
    if not isinstance(optimizer, Optimizer):
        raise BadInputError(
            f"a Part's optimizer function must return a torch.optim.Optimizer, not {optimizer!r:.40}"
        )
    if _needs_argument(optimizer.step):
        raise UnsupportedError(
            f"{type(optimizer).__name__} needs a closure that computes the loss again, "
            "and trainer.update() has only one loss; use an optimizer whose step() takes no argument"
        )
    _require_the_parts_weights(part, optimizer)
    return optimizer


def refuse_if_of_sharding(optimizer: Optimizer, error: RuntimeError) -> None:
    """Raise UnsupportedError if the error of an optimizer's step says that it takes no sharded weights."""
    if re.search("DTensor|sharding", str(error), re.IGNORECASE):
        raise UnsupportedError(
            f"{type(optimizer).__name__} cannot update sharded weights in this PyTorch "
            f"({str(error).splitlines()[0]:.100}); use --strategy ddp, or another optimizer"
        ) from error


class Schedule:
    """A part's learning-rate scheduler. It is stepped after each update, even one that a scaler skipped."""

    def __init__(self, part: Part, optimizer: object) -> None:
        assert part.schedule
        if not isinstance(optimizer, Optimizer):
            raise UnsupportedError(
                "the strategy's wrap_optimizer() returns no torch.optim.Optimizer, which a schedule needs"
            )
        self._scheduler, self._steps = part.schedule(optimizer), 0
        self.name = type(self._scheduler).__name__
        if not callable(getattr(self._scheduler, "step", None)):
            raise BadInputError(
                "a Part's schedule must take the optimizer and return a scheduler, such as "
                f"`lambda optimizer: LambdaLR(optimizer, factor)`, but it returned {self._scheduler!r:.40}"
            )
        if _needs_argument(self._scheduler.step):
            raise UnsupportedError(
                f"{self.name} needs a validation metric, which a trial does not have; "
                "use a schedule whose step() takes no argument"
            )

    def step(self) -> None:
        self._steps += 1
        try:
            self._scheduler.step()
        except (ValueError, IndexError) as error:  # as OneCycleLR does at its end
            raise BadInputError(
                f"{self.name} failed at update {self._steps:,} ({error}). A trial warms up and is timed by "
                "the clock, so give the schedule more steps than any trial will take"
            ) from error
