"""The reference for parity: the workload's own code and PyTorch's optimizer, with no graph in between."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ....graphs import ir as files
from ....graphs.analysis.parity import Step, examine
from ....graphs.analysis.sketch import NUDGED, PREPARED_FILE, RATES, REFERENCE_FILE, Sketches
from ....graphs.ir import Operation
from ....protocol import Distances, Spec
from ..building import evaluating
from ..optimizers import make_optimizer
from ..part_trainer import clip
from ..tensors import tensors_in
from .tracer import Tracer, named_weights
from .translation import LossRecorder, Translation, as_arrays, save, translate

# About a weight's last bit. A deep network amplifies that in a few steps, and the tolerance allows for it.
_PERTURBATION = 2.0**-52


class _ComputingTracer(Tracer):
    """A tracer that computes each layer's values, and keeps them under the layer's name in the graph."""

    def __init__(
        self, translation: Translation, batch: Any, masks: Mapping[str, Any], dtype: torch.dtype
    ) -> None:
        super().__init__(
            translation.part.module,
            {**translation.weights, **named_weights(translation.part.module)},
            tensors_in(batch),
        )
        self._masks, self._type = masks, dtype
        self.layers: dict[str, Any] = {}

    def execute(self, func: Callable[..., Any], args: Any, kwargs: Any, name: str) -> Any:
        if name == "dropout" or (name in ("float", "to") and args[0].is_floating_point()):
            return args[0].clone()
        args, kwargs = widened((args, kwargs), self._type)
        return func(*args, **kwargs)

    def recorded(self, node: Operation, operand: Tensor, out: Tensor) -> Tensor:
        if node.operator == "dropout":
            out = operand * torch.from_numpy(self._masks[node.name]) / (1 - node.options["chance"])
        self.layers[node.name] = out.detach().numpy().copy()
        return out


def widened(value: Any, dtype: torch.dtype) -> Any:
    """Return a nested value with each floating-point tensor cast to `dtype`."""
    return tree_map_only(
        Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value
    )


class _PytorchSubject:
    """Implements `parity.Subject` by running the workload in PyTorch."""

    def __init__(self, translation: Translation, batches: list[Any], dtype: torch.dtype) -> None:
        self._translation, self._type, self._batches = translation, dtype, widened(batches, dtype)
        self._module = translation.part.module.to(dtype)
        self._trained: list[Tensor] = [weight for weight in self._module.parameters() if weight.requires_grad]
        self._optimizer = make_optimizer(translation.part, self._trained, "cpu", "plain")

    def step(self, number: int, share_of_rate: float, masks: Mapping[str, Any]) -> Step:
        batch = tree_map_only(Tensor, Tensor.clone, self._batches[number % len(self._batches)])
        recorder = LossRecorder()
        tracer = _ComputingTracer(self._translation, batch, masks, self._type)
        with tracer.recording():
            self._translation.workload.step(batch, recorder)
        self._optimizer.zero_grad()
        recorder.losses[0].backward()
        named = self._module.named_parameters()
        gradients = {name: weight.grad.numpy().copy() for name, weight in named if weight.grad is not None}
        clip(self._translation.part, self._trained)
        self._optimizer.param_groups[0]["lr"] = share_of_rate * self._translation.network.recipe.lr
        self._optimizer.step()
        return Step(recorder.losses[0].detach().numpy(), tracer.layers, gradients)

    def predict(self) -> Any:
        batch = tree_map_only(Tensor, Tensor.clone, self._batches[0])
        with evaluating(self._module), _ComputingTracer(self._translation, batch, {}, self._type).recording():
            scores = self._translation.workload.predict(batch)
        return scores.detach().numpy()

    def weights(self) -> Mapping[str, Any]:
        return {name: weight.detach().numpy() for name, weight in named_weights(self._module).items()}


def write_reference(spec: Spec, folder: Path) -> Distances:
    """Write the traced model, and sketches of what PyTorch computes with it in fp32 and fp64."""
    translation, sketches = translate(spec), Sketches()
    save(translation, folder)
    initial_weights = files.Arrays(folder / files.WEIGHTS_FILE)
    batches = [translation.workload.prepare(batch) for batch in translation.batches[: len(RATES["fp64"])]]
    arrays = as_arrays(batches)
    files.save_batches(folder / PREPARED_FILE, arrays)
    for precision, dtype in (("fp32", torch.float32), ("fp64", torch.float64)):
        for name, weight in named_weights(translation.part.module).items():
            weight.data = torch.from_numpy(initial_weights[name])
        sketches.add(precision, "input", dict(zip(translation.network.training.inputs, arrays[0])))
        parameters = examine(
            _PytorchSubject(translation, batches, dtype),
            translation.network,
            initial_weights,
            precision,
            sketches,
        )
    nudged, generator = Sketches(), torch.Generator().manual_seed(0)
    for name, weight in named_weights(translation.part.module).items():
        exact = torch.from_numpy(initial_weights[name]).double()
        weight.data = exact * (1 + _PERTURBATION * torch.randn(exact.shape, generator=generator).double())
    examine(
        _PytorchSubject(translation, batches, torch.float64),
        translation.network,
        initial_weights,
        "fp64",
        nudged,
    )
    sketches.update({NUDGED + key: sketch for key, sketch in nudged.items()})
    files.save_arrays(folder / REFERENCE_FILE, sketches)
    loss = float(sketches["fp32/losses/step 1"][1])
    return Distances(parameters, loss if math.isfinite(loss) else None, [])
