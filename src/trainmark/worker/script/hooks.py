"""Turns the calls of a script's optimizers and loss scalers into a count of updates."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_MAX_FLAGS = 1024


@dataclass
class Tally:
    """The updates of one optimizer. One that the loss scaler skipped counts, as its passes were computed."""

    optimizer: Any
    updates: int = 0
    is_wrapper: bool = False  # its step has called another optimizer's
    _skipped: int = 0
    _overflows: list[Tensor] = field(default_factory=list)  # of a fused optimizer, which skips on the device

    def note_skip(self) -> None:
        self._skipped += 1

    def note_overflow_flag(self, flag: Tensor) -> None:
        """Keep the flag, without waiting for the device."""
        self._overflows.append(flag)
        if len(self._overflows) > _MAX_FLAGS:
            self._overflows = [torch.cat([flag.reshape(-1) for flag in self._overflows])]

    def skipped(self) -> int:
        """Return the updates that a loss scaler has skipped so far. This waits for the device."""
        if self._overflows:
            self._skipped += int(torch.cat([flag.reshape(-1) for flag in self._overflows]).count_nonzero())
            self._overflows = []
        return self._skipped


def _outside_compiler(function: Callable[..., None]) -> Callable[..., None]:
    """Keep torch.compile from tracing a function. Unlike the public way, this imports the compiler late."""
    return torch._disable_dynamo(lambda *arguments: function(*arguments))  # type: ignore[attr-defined]


class StepHooks:
    """Calls `on_update` once for each update, however many wrappers and loss scalers it passes through."""

    def __init__(self, on_update: Callable[[Tally], None]) -> None:
        self.tallies: dict[int, Tally] = {}  # by the outermost optimizer's id, in the order of first calls
        self.on_optimizer: Callable[[Tally], None] | None = None  # called before and after each step
        self._on_update = on_update
        self._depth = self._optimizers = 0  # the calls under way, and the optimizers' among those so far
        self._current: Tally | None = None
        self._scaled_at: int | None = None  # the value of `_optimizers` when a loss scaler was called
        self._has_flag = False
        register_optimizer_step_pre_hook(_outside_compiler(self._before_optimizer))
        register_optimizer_step_post_hook(_outside_compiler(self._after_optimizer))
        self._hook_scaler(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler)

    def _hook_scaler(self, scaler_class: Any) -> None:
        """A loss scaler that finds an overflow never calls an unfused optimizer, so it needs its own hook."""
        step = scaler_class.step
        before, after = _outside_compiler(self._before_scaler), _outside_compiler(self._leave)

        @functools.wraps(step)
        def hooked_step(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
            before(optimizer)
            result = step(scaler, optimizer, *arguments, **options)
            after()
            return result

        scaler_class.step = hooked_step

    def _enter(self, optimizer: Any) -> Tally:
        if not (self._depth and self._current):
            if id(optimizer) not in self.tallies:
                self.tallies[id(optimizer)] = Tally(optimizer)
            self._current = self.tallies[id(optimizer)]
            self._optimizers, self._scaled_at, self._has_flag = 0, None, False
        self._depth += 1
        return self._current

    def _leave(self) -> None:
        self._depth -= 1
        if self._depth or not (tally := self._current):
            return
        if self._scaled_at == self._optimizers:
            tally.note_skip()
        elif tally.is_wrapper and self._optimizers == 1:
            return  # it is accumulating gradients, and did not call the optimizer that it wraps
        tally.updates += 1
        self._on_update(tally)

    def _before_scaler(self, optimizer: Any) -> None:
        self._enter(optimizer)
        self._scaled_at = self._optimizers

    def _before_optimizer(self, optimizer: Any, *arguments: Any) -> None:
        tally = self._enter(optimizer)
        self._optimizers += 1
        tally.is_wrapper |= self._optimizers > 1 and optimizer is not tally.optimizer
        if self._scaled_at is not None and not self._has_flag:
            flag = getattr(optimizer, "found_inf", None)
            if isinstance(flag, Tensor):
                tally.note_overflow_flag(flag)
                self._has_flag = True
        if self.on_optimizer:
            self.on_optimizer(tally)

    def _after_optimizer(self, *arguments: Any) -> None:
        if self.on_optimizer and self._current:  # with a closure, the gradients exist only now
            self.on_optimizer(self._current)
        self._leave()


class CallWatch:
    """Notes the steps before which a function of PyTorch was called."""

    def __init__(self, owner: Any, name: str, current_step: Callable[[], int]) -> None:
        self.steps, self._last_step = 0, -1
        function, note = getattr(owner, name), _outside_compiler(lambda: self._note(current_step()))

        @functools.wraps(function)
        def noting(*arguments: Any, **options: Any) -> Any:
            note()
            return function(*arguments, **options)

        noting.__module__ = getattr(owner, "__module__", owner.__name__)  # where pickle must find it
        setattr(owner, name, noting)

    def _note(self, step: int) -> None:
        self.steps += step != self._last_step
        self._last_step = step
