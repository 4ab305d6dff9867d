"""Trains one part of a workload, and records the evidence that it was trained."""

from __future__ import annotations

import array
import dataclasses
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...protocol import PartEvidence, Spec
from ...strategies.base import Strategy
from ...trial import evidence
from ...workload import Part, Workload
from . import compat, devices, initialisation
from .gradient_watch import GradientWatch
from .optimizers import Schedule, make_optimizer, refuse_if_of_sharding


def _read(values: list[Tensor]) -> list[float]:
    return torch.stack([value.reshape(()).float() for value in values]).tolist() if values else []


def clip(part: Part, weights: list[Tensor]) -> None:
    """Clip the gradients by norm and by value, if the part asks for that."""
    if part.clip_norm is not None:
        nn.utils.clip_grad_norm_(weights, part.clip_norm)
    if part.clip_value is not None:
        nn.utils.clip_grad_value_(weights, part.clip_value)


class PartTrainer:
    """Runs the backward pass, gradient exchange, loss scaling and optimizer step for one `Part`."""

    def __init__(
        self,
        name: str,
        part: Part,
        workload: Workload,
        spec: Spec,
        strategy_class: type[Strategy] | None,
        is_only_part: bool,
    ) -> None:
        self.name = name
        self.part, self._seed, device = part, spec.seed, workload.device
        self._scaler = compat.make_scaler(device.type) if spec.precision == "fp16" else None
        self.strategy = strategy = (strategy_class or Strategy)(part, spec.strategy_megabytes, self._scaler)
        if spec.architecture or (spec.tuning != "plain" and device.type != "cpu"):
            strategy.half_type = devices.HALF_TYPES.get(spec.precision)
        strategy.spec, strategy.device = spec, device
        strategy.tensor_parallel_plan = workload.tensor_parallel_plan(part) if spec.tp > 1 else {}
        self._names_to_fill = {
            name
            for name, weight in part.module.named_parameters()
            if weight.is_meta and device.type != "meta"
        }
        if strategy.shards:  # first, so that no rank ever holds a whole model that was made on meta
            part.wrapped = strategy.wrap(part.module)
        if self._names_to_fill:
            initialisation.allocate(part.module, device)
            self.refill()
        if not strategy.shards:
            part.wrapped = strategy.wrap(part.module)
        self.weights: list[Tensor] = [weight for weight in part.module.parameters() if weight.requires_grad]
        self.start_optimizer()
        self.losses: list[Tensor] = []
        stage = spec.layout.pipeline_rank_of(workload._rank) if spec.layout and spec.pp > 1 else 0
        self.gradient_watch = GradientWatch(part, self.weights, stage)
        # With several parts, a loss may flow through the others, which must get no gradient from it.
        self._inputs = None if is_only_part or strategy.needs_whole_backward else self.weights
        self._gets_stray_gradients = not is_only_part and strategy.needs_whole_backward
        self._exchanges = strategy_class is not None
        self._has_clip_limits = part.clip_norm is not None or part.clip_value is not None
        self._clips = self._has_clip_limits and not strategy.clips
        self._unit_loss = torch.ones((), device=device)
        self._scales: list[Tensor] = []  # before the first update, then after each
        self._note_scale()
        self._earlier_losses, self._earlier_skips = array.array("d"), 0
        self._copy_losses = False
        self._untimed_updates = 0
        self._first_checksum = ""
        self._accumulated: Tensor | None = None  # the loss of this step's micro-batches so far
        self.apply_gradients: Callable[[], None] = self._apply_gradients  # `max` puts a compiled one here

    def start_optimizer(self) -> None:
        """Make the optimizer and its schedule, as they are before the first update."""
        part, strategy = self.part, self.strategy
        self.is_in_own_optimizer = False  # whose arithmetic, such as Muon's, is not the model's
        self._plain_optimizer = make_optimizer(part, self.weights, strategy.device.type, strategy.spec.tuning)
        if part.has_own_optimizer:
            self._plain_optimizer.register_step_pre_hook(lambda *_: self._note_in_optimizer(True))
            self._plain_optimizer.register_step_post_hook(lambda *_: self._note_in_optimizer(False))
        self.optimizer = strategy.wrap_optimizer(self._plain_optimizer)
        self._schedule = Schedule(part, self.optimizer) if part.schedule else None

    def _note_in_optimizer(self, is_inside: bool) -> None:
        self.is_in_own_optimizer = is_inside

    @property
    def has_host_state(self) -> bool:
        """Whether an update may depend on more than tensors that start at zero, as a schedule does."""
        return self.part.has_own_optimizer or self._schedule is not None

    @property
    def optimizer_name(self) -> str:
        """The optimizer's class, and that of its schedule."""
        name = type(self._plain_optimizer).__name__
        return f"{name} with {self._schedule.name}" if self._schedule else name

    @property
    def filled_weights(self) -> dict[str, Tensor]:
        """This rank's weights that were made on the meta device, by name."""
        weights = self.strategy.named_weights() if self._names_to_fill else {}
        return {name: weight for name, weight in weights.items() if name in self._names_to_fill}

    def refill(self) -> None:
        """Give the weights that were made on the meta device their first values."""
        initialisation.fill(self.filled_weights, self._seed)

    @property
    def scaler(self) -> Any:
        return self._scaler

    @property
    def has_wrapped_optimizer(self) -> bool:
        return self.optimizer is not self._plain_optimizer

    @property
    def has_plain_optimizer(self) -> bool:
        """Whether the strategy neither wraps nor shards the optimizer."""
        return not (self.has_wrapped_optimizer or self.strategy.shards)

    def micro_batch(self, number: int, count: int) -> AbstractContextManager[Any]:
        """Return the strategy's context for micro-batch `number` of `count`, counted from 1."""
        return self.strategy.micro_batch(number, count) if self._exchanges else nullcontext()

    def _backward(self, loss: Tensor) -> None:
        if self._gets_stray_gradients and self._accumulated is None:
            self.optimizer.zero_grad()
        (loss if self._scaler is None else self._scaler.scale(loss)).backward(inputs=self._inputs)

    def accumulate(self, loss: Tensor) -> None:
        """Add a micro-batch's gradients to those that the next `update` will apply."""
        self._backward(loss)
        self._accumulated = loss.detach() + (0 if self._accumulated is None else self._accumulated)

    def _apply_gradients(self) -> None:
        if self._clips:
            clip(self.part, self.weights)
        self.optimizer.step()

    def _step_optimizer(self) -> None:
        if (scaler := self._scaler) is None:
            self.apply_gradients()
            return
        if self._clips:
            scaler.unscale_(self.optimizer)
            clip(self.part, self.weights)
        scaler.step(self.optimizer)
        scaler.update()
        self._note_scale()

    def update(self, loss: Tensor) -> None:
        """Run the backward pass, exchange the gradients, update the weights and record the loss."""
        recorded_loss = loss.detach().clone() if self._copy_losses else loss.detach()
        self._backward(loss)
        if self.gradient_watch.is_on:
            self.gradient_watch.look()
        self.losses.append(recorded_loss if self._accumulated is None else recorded_loss + self._accumulated)
        self._accumulated = None
        if self._exchanges:
            self.strategy.exchange(self.weights)
        try:
            self._step_optimizer()
        except RuntimeError as error:
            if self.is_in_own_optimizer and self.strategy.shards:
                refuse_if_of_sharding(self._plain_optimizer, error)
            raise
        if self._schedule:
            self._schedule.step()
        for weight in self.weights:
            weight.grad = None

    @property
    def records(self) -> tuple[list[Tensor], list[Tensor]]:
        """The lists to which an update appends tensors. A replayed update must do so too."""
        return self.losses, self._scales

    def take_losses(self) -> list[float]:
        """Return the losses so far, and forget them and any update that was left half done."""
        losses = _read(self.losses)
        self.losses, self._scales, self._accumulated = [], [], None
        self._note_scale()
        for weight in self.weights:
            weight.grad = None
        return losses

    def stop_exchanging(self) -> bool:
        """Continue training without exchanging gradients. Return whether the strategy allows that."""
        self._wrappers = self.part.wrapped, self.optimizer  # taking one apart can need its peers
        self.part.wrapped, self.optimizer = self.part.module, self._plain_optimizer
        self._exchanges, self._clips = False, self._has_clip_limits
        return self.strategy.stop()

    def _note_scale(self) -> None:
        if self._scaler is not None:
            self._scales.append(self._scaler.scale(self._unit_loss))  # `get_scale` would wait for the device

    def _skips(self) -> list[bool]:
        """Return, for each recorded update, whether the loss scaler skipped it."""
        scales = _read(self._scales)
        return [after < before or after == 0 for before, after in zip(scales, scales[1:])]

    def release_loss_buffers(self) -> None:
        """Keep copies of the losses from now on, if they hold on to large buffers.

        Some losses, such as MSE, are a view of a buffer that is as large as their input.
        """
        if any(loss.untyped_storage().nbytes() > 64 for loss in self.losses):
            self._copy_losses = True
            self.losses = [loss.clone() for loss in self.losses]

    def settled(self) -> bool:
        """Return whether the strategy is ready and the loss scaler, if any, applied the last two updates."""
        return self.strategy.settled() and (self._scaler is None or self._skips()[-2:] == [False, False])

    def count_updates(self) -> int:
        return len(self._earlier_losses) + len(self.losses)

    def open_window(self) -> None:
        """Record the state at the start of the timed window, and lower the loss scale to leave headroom."""
        self._untimed_updates, self._earlier_skips = self.count_updates(), 0
        self._first_checksum = self.strategy.summarise(self.weights).checksum
        if self._scaler is not None:
            state = self._scaler.state_dict()
            self._scaler.load_state_dict({**state, "scale": state["scale"] / evidence.SCALE_HEADROOM})
            self._scales.clear()
            self._note_scale()

    def read_losses(self) -> None:
        """Move the recorded losses and skipped updates to the host, so that tensors do not pile up."""
        self._earlier_losses.extend(_read(self.losses))
        self._earlier_skips += sum(self._skips())
        self.losses, self._scales = [], self._scales[-1:]

    def recent_loss(self, updates: int) -> float | None:
        """Return the mean loss of the last `updates` updates."""
        return evidence.mean(_read(self.losses[-updates:]))

    def evidence(self, counts_steps: bool = False, updates_in_slices: int | None = None) -> PartEvidence:
        """Return the losses, update counts and checksums from which the driver verifies training."""
        summary = self.strategy.summarise(self.weights)
        found = evidence.describe_part(
            self.name,
            parameters=summary.parameters,
            losses=self._earlier_losses + array.array("d", _read(self.losses)),
            untimed_updates=self._untimed_updates,
            skipped_updates=self._earlier_skips + sum(self._skips()),
            checksums=(self._first_checksum, summary.checksum),
            weights_finite=summary.is_finite,
            counts_steps=counts_steps,
            updates_in_slices=updates_in_slices,
        )
        groups = self.optimizer.param_groups if self._schedule else []
        rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
        return dataclasses.replace(found, learning_rate=max(filter(math.isfinite, rates), default=None))
