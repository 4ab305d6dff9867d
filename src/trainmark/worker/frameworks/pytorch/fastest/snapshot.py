"""Rolls training back to its start, in place, so that compiled code and CUDA graphs stay valid."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....workload import Workload
from .. import devices
from ..building import attributes
from ..tensors import local_shard
from ..trainer import TorchTrainer


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a sharded tensor, or the whole of any other tensor."""
    return local_shard(tensor).detach()


class Snapshot:
    """A copy on the host of the weights, buffers, loss scales and random number generators.

    Take it before the first update, when the optimizer's state is all zero. Weights that were filled from
    the seed are not copied, but filled again.
    """

    def __init__(self, workload: Workload, trainer: TorchTrainer) -> None:
        self._trainer, device = trainer, trainer.device
        self._generators: list[Any] = [
            (random.setstate, random.getstate()),
            (np.random.set_state, np.random.get_state()),
        ]
        for module in {torch.random, torch.random if device.type == "cpu" else devices.module(device)}:
            self._generators.append((module.set_rng_state, module.get_rng_state()))
        self._weights = [
            weight for part_trainer in trainer.learners.values() for weight in part_trainer.weights
        ]
        others = [buffer for module in trainer.modules for buffer in module.buffers()]
        others += [value for _, value in attributes(workload) if isinstance(value, Tensor)]
        filled = {
            id(weight) for learner in trainer.learners.values() for weight in learner.filled_weights.values()
        }
        self._saved = [
            (tensor, _local(tensor).to("cpu", copy=True))
            for tensor in (*self._weights, *others)
            if id(tensor) not in filled
        ]
        self._scalers = [
            part_trainer.scaler for part_trainer in trainer.learners.values() if part_trainer.scaler
        ]
        self._first_scales = self.scales()

    def scales(self) -> list[float]:
        """Return the current scale of each loss scaler."""
        return [scaler.get_scale() for scaler in self._scalers]

    @torch.no_grad()
    def restore(self, scales: list[float] | None = None) -> None:
        """Restore the weights and buffers, reset the optimizers, and set the loss scales.

        Without `scales`, the loss scales go back to their initial values.
        """
        self._trainer.synchronize()
        for tensor, saved in self._saved:
            _local(tensor).copy_(saved)
        for scaler, scale in zip(self._scalers, scales or self._first_scales):
            scaler.load_state_dict({**scaler.state_dict(), "scale": scale, "_growth_tracker": 0})
            scaler._per_optimizer_states.clear()  # a step that failed may have left it half way
        for part_trainer in self._trainer.learners.values():
            part_trainer.refill()
            part_trainer.take_losses()
            if part_trainer.has_host_state:  # no technique that holds on to an optimizer is applied to it
                part_trainer.start_optimizer()
                continue
            for state in part_trainer.optimizer.state.values():
                for value in state.values():
                    if isinstance(value, Tensor):
                        _local(value).zero_()

    def restore_random_numbers(self) -> None:
        for set_state, state in self._generators:
            set_state(state)

    @torch.no_grad()
    def perturb(self, share: float) -> None:
        """Change each weight at random by up to this share of its value, in the same way on every rank."""
        torch.manual_seed(0)
        for weight in map(_local, self._weights):
            weight.mul_(torch.empty_like(weight).uniform_(1 - share, 1 + share))
