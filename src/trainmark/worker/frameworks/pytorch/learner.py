"""Trains one part, and keeps the evidence that it did."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from ...protocol import PartEvidence, Spec
from ...workload import SGD, Part
from . import compat

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Once the scaler has found its limit it steps this far back, or a short window could still overflow.
_SCALE_HEADROOM = 8


def checksum(weights: list[Tensor]) -> str:
    """Sums each tensor's bit patterns on its device, so the least change of one weight shows."""
    sums = [w.detach().view(_INTEGERS[w.element_size()]).sum(dtype=torch.int64) for w in weights]
    return hashlib.sha256(repr(torch.stack(sums).tolist()).encode()).hexdigest()[:16]


def _make_optimizer(part: Part, weights: list[Tensor], kind: str, tuning: str) -> torch.optim.Optimizer:
    name = type(part.optimizer).__name__
    options: dict[str, Any] = dataclasses.asdict(part.optimizer)
    sparse = any(getattr(module, "sparse", False) is True for module in part.module.modules())
    if compat.has_fused(name, kind, weights) and not sparse and tuning != "plain":
        options["fused"] = True
    optimizer: torch.optim.Optimizer = getattr(torch.optim, name)(weights, **options)
    if isinstance(part.optimizer, SGD) and part.optimizer.momentum and options.get("fused"):
        # Fused SGD leaves new momentum buffers uninitialised when a loss scaler skips its first step.
        for weight in weights:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def _read(values: list[Tensor]) -> list[float]:
    return torch.stack([value.reshape(()).float() for value in values]).tolist() if values else []


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values and all(map(math.isfinite, values)) else None


class Learner:
    def __init__(self, name: str, part: Part, device: torch.device, spec: Spec, *, alone: bool) -> None:
        self.name = name
        self.part = part
        self.weights: list[Tensor] = [w for w in part.module.parameters() if w.requires_grad]
        self.optimizer = _make_optimizer(part, self.weights, device.type, spec.tuning)
        self.losses: list[Tensor] = []
        # With several parts, a loss may flow through the others, which must get no gradient from it.
        self._inputs = None if alone else self.weights
        self._clips = part.clip_norm is not None or part.clip_value is not None
        self._scaler = compat.make_scaler(device.type) if spec.precision == "fp16" else None
        self._one = torch.ones((), device=device)
        self._scales: list[Tensor] = []  # before the first update, then after each
        self._note_scale()
        self._copy_losses = False
        self._untimed_updates = 0
        self._first_checksum = ""

    def update(self, loss: Tensor) -> None:
        self.losses.append(loss.detach().clone() if self._copy_losses else loss.detach())
        scaler = self._scaler
        if scaler is None:
            loss.backward(inputs=self._inputs)
            if self._clips:
                self._clip()
            self.optimizer.step()
        else:
            scaler.scale(loss).backward(inputs=self._inputs)
            if self._clips:
                scaler.unscale_(self.optimizer)
                self._clip()
            scaler.step(self.optimizer)
            scaler.update()
            self._note_scale()
        for weight in self.weights:
            weight.grad = None

    def _clip(self) -> None:
        if self.part.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.weights, self.part.clip_norm)
        if self.part.clip_value is not None:
            nn.utils.clip_grad_value_(self.weights, self.part.clip_value)

    def _note_scale(self) -> None:
        if self._scaler is not None:
            self._scales.append(self._scaler.scale(self._one))  # `get_scale` would wait for the device

    def _skips(self) -> list[bool]:
        scales = _read(self._scales)
        return [after < before or after == 0 for before, after in zip(scales, scales[1:])]

    def release_loss_buffers(self) -> None:
        """Some losses, such as MSE, are a view of a buffer as large as their input. Keep copies of those."""
        if any(loss.untyped_storage().nbytes() > 64 for loss in self.losses):
            self._copy_losses = True
            self.losses = [loss.clone() for loss in self.losses]

    def scaler_settled(self) -> bool:
        return self._scaler is None or self._skips()[-2:] == [False, False]

    def open_window(self) -> None:
        self._untimed_updates = len(self.losses)
        self._first_checksum = checksum(self.weights)
        if self._scaler is not None:
            state = self._scaler.state_dict()
            self._scaler.load_state_dict({**state, "scale": state["scale"] / _SCALE_HEADROOM})
            self._scales.clear()
            self._note_scale()

    def evidence(self) -> PartEvidence:
        losses = _read(self.losses)
        last_checksum = checksum(self.weights)
        return PartEvidence(
            name=self.name,
            parameters=sum(weight.numel() for weight in self.weights),
            timed_updates=len(losses) - self._untimed_updates,
            skipped_updates=sum(self._skips()),
            non_finite_losses=sum(not math.isfinite(loss) for loss in losses),
            first_loss=_mean(losses[:1]),
            last_loss=_mean(losses[-max(1, len(losses) // 10) :]),
            weights_changed=last_checksum != self._first_checksum,
            weights_finite=all(bool(weight.isfinite().all()) for weight in self.weights),
            checksum=last_checksum,
        )
