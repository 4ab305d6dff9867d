"""Prepares a workload's modules for inference, and watches what they return."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ...protocol import InferenceEvidence, Spec, is_file_name
from ...workload import Workload
from . import initialisation

_CALIBRATION_IMAGES = 4


def is_inference(workload: Workload, spec: Spec) -> bool:
    """Return whether a trial runs a model without training it. A built-in probe has no model."""
    return spec.forward_only or (not workload.trains and is_file_name(spec.definition))


def fill_if_on_meta(module: nn.Module, device: torch.device, seed: int) -> None:
    """Give memory and values to the weights that were made on the meta device."""
    names = [name for name, weight in module.named_parameters() if weight.is_meta]
    if names and device.type != "meta":
        initialisation.allocate(module, device)
        initialisation.fill({name: module.get_parameter(name) for name in names}, seed)


def cast_weights_once(module: nn.Module, half_type: torch.dtype) -> None:
    """Store in half precision the weights that autocast would otherwise cast at every step."""
    for layer in module.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d, nn.MultiheadAttention)):
            layer.to(half_type)


def fit_batch_norm(module: nn.Module, batch: Any) -> None:
    """Set an image model's batch-norm statistics from one pass. Call it under the steps' autocast.

    An untrained model's statistics normalise nothing, so its activations would grow or vanish with depth.
    """
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    if not norms:
        return
    images = batch[0][:_CALIBRATION_IMAGES]
    noise = torch.randn(_CALIBRATION_IMAGES, *images.shape[1:]).to(images)  # a batch of one has no variance
    for layer in norms:
        layer.train().momentum = 1.0
    module(torch.cat([images, noise]))
    module.eval()


def _floats_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        if output.is_floating_point() and output.numel() and not (output.is_nested or output.is_sparse):
            yield output
    elif isinstance(output, (list, tuple, Mapping)):
        for member in output.values() if isinstance(output, Mapping) else output:
            yield from _floats_in(member)


class OutputWatch:
    """Notes whether modules return NaN or overflow, in some untimed steps."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(modules))
        self._largest: list[Tensor] = []

    def _look(self, module: nn.Module, inputs: Any, output: Any) -> None:
        with _disable_current_modes():  # these operators are not the step's
            # The maximum keeps a NaN, and passes the minus infinity that masks a logit.
            self._largest += [tensor.detach().max() for tensor in _floats_in(output)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._modules:
                hooks.callback(module.register_forward_hook(self._look).remove)
            yield

    def evidence(self) -> InferenceEvidence:
        weights = {weight for module in self._modules for weight in module.parameters()}
        return InferenceEvidence(
            parameters=sum(weight.numel() for weight in weights),
            outputs=len(self._largest),
            non_finite_outputs=sum(not float(largest) < math.inf for largest in self._largest),
        )
