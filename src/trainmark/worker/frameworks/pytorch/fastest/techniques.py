"""The techniques of `--tuning max`. Each is a context that yields the new step, and undoes itself on exit."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ....protocol import FlopCounts, Spec
from ....workload import Workload
from .. import compat
from ..part_trainer import PartTrainer
from ..trainer import Step, TorchTrainer
from .cuda_graph import NotStaticError, Replayer, signature

MAX_COMPILED_PRODUCTS = 2000  # the compiler unrolls loops, and would take hours over more
# The compiled step then draws the same random numbers as the eager one, so their losses can be compared.
_OPTIONS: dict[str, Any] = {"fallback_random": True}


class NotApplicableError(Exception):
    """A technique cannot be used for this trial. The message says why."""


@dataclass(frozen=True)
class Subject:
    """The trial to which a technique is applied."""

    spec: Spec
    workload: Workload
    trainer: TorchTrainer
    watched: FlopCounts  # of the first step
    batches: list[Any]  # on which the losses are checked
    resident: list[Any]  # all batches of the trial, or none if they are streamed


class _Updater:
    """The trainer as a compiled step sees it. The backward pass cannot be traced, so the graph ends here."""

    def __init__(self, trainer: TorchTrainer) -> None:
        self.update = torch.compiler.disable(trainer.update)


@contextlib.contextmanager
def compiled_step(subject: Subject, step: Step) -> Iterator[Step]:
    """Compile the forward pass with its loss, and with them their backward pass."""
    trainer = subject.trainer
    products = round(subject.watched.products / len(trainer.micro_batches))
    has_blocks = any(part.blocks for part in trainer.learners)
    if products > MAX_COMPILED_PRODUCTS and not has_blocks:
        raise NotApplicableError(
            f"a step of over {MAX_COMPILED_PRODUCTS:,} matmuls and convolutions takes too long to compile"
        )
    if any(part_trainer.strategy.hooks_layers for part_trainer in trainer.learners.values()):
        raise NotApplicableError("the strategy works through hooks on each layer")
    # One graph through several parts could be differentiated only once.
    if len(trainer.learners) > 1 or has_blocks:
        with trainer.compiled(options=_OPTIONS), compat.backward_outside_autocast():
            yield step
        return
    compiled, updater = torch.compile(subject.workload.step, options=_OPTIONS), _Updater(trainer)
    with trainer.compiling(), compat.backward_outside_autocast():
        yield trainer.accumulating(lambda batch, _: compiled(batch, updater))


@contextlib.contextmanager
def _optimizer_options(part_trainers: list[PartTrainer], **options: Any) -> Iterator[None]:
    groups = [group for part_trainer in part_trainers for group in part_trainer.optimizer.param_groups]
    before = [{name: group[name] for name in options if name in group} for group in groups]
    for group, known in zip(groups, before):
        group.update({name: options[name] for name in known})
    try:
        yield
    finally:
        for group, known in zip(groups, before):
            group.update(known)


def _require_fixed_update(trainer: TorchTrainer) -> None:
    """Refuse an update that may read numbers on the host, which a compiled or captured one would fix."""
    if any(part.schedule for part in trainer.learners):
        raise NotApplicableError("it would fix the learning rate, which a schedule changes")
    if any(part.has_own_optimizer for part in trainer.learners):
        raise NotApplicableError("the workload's own optimizer may keep state on the host")


@contextlib.contextmanager
def compiled_optimizer(subject: Subject, step: Step) -> Iterator[Step]:
    """Compile gradient clipping and the optimizer step together, so that the compiler fuses them."""
    part_trainers = list(subject.trainer.learners.values())
    _require_fixed_update(subject.trainer)
    if any(part_trainer.scaler for part_trainer in part_trainers):
        raise NotApplicableError("loss scaling needs the fused optimizer, which skips a step on the device")
    if not all(part_trainer.has_plain_optimizer for part_trainer in part_trainers):
        raise NotApplicableError("the strategy shards or wraps the optimizer")
    is_cuda, eager = (
        subject.trainer.device.type == "cuda",
        [part_trainer.apply_gradients for part_trainer in part_trainers],
    )
    options = _optimizer_options(part_trainers, fused=None, foreach=is_cuda, capturable=is_cuda)
    with subject.trainer.compiling(), options:
        for part_trainer in part_trainers:
            part_trainer.apply_gradients = torch.compile(part_trainer.apply_gradients, dynamic=False)
        try:
            yield step
        finally:
            for part_trainer, apply_gradients in zip(part_trainers, eager):
                part_trainer.apply_gradients = apply_gradients


@contextlib.contextmanager
def cuda_graph(subject: Subject, step: Step) -> Iterator[Step]:
    """Capture the whole step as a CUDA graph, and replay it."""
    trainer, period = subject.trainer, subject.workload.period
    if trainer.device.type != "cuda":
        raise NotApplicableError("it needs a CUDA or ROCm device")
    _require_fixed_update(trainer)
    if subject.spec.pp > 1:
        raise NotApplicableError("a pipeline's schedule is not captured")
    if (subject.spec.ranks > 1 and not subject.spec.layout) or subject.spec.uses_horovod:
        raise NotApplicableError("a strategy's collectives are not captured")
    seen = collections.Counter(map(signature, subject.batches))
    has_others = any(signature(batch) not in seen for batch in subject.resident)
    if has_others or min(seen.values()) < len(subject.batches) // period:
        raise NotStaticError("the batches differ in shape")
    replayer = Replayer(step, subject.workload, trainer)
    with _optimizer_options(list(trainer.learners.values()), capturable=True), contextlib.closing(replayer):
        yield replayer
