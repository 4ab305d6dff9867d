"""Traces a workload into a model that JAX and TensorFlow can train, or says why that is not possible."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from .... import imports
from ....data.image_loader import Images
from ....graphs import ir as files
from ....graphs.ir import Graph, Recipe, TracedModel
from ....graphs.origin import TraceOrigin
from ....protocol import Gradients, Nothing, RankPlacement, Spec, UnsupportedError, as_json
from ....trial.control_plane import SingleProcess
from ....trial.loop import RESIDENT_BATCHES
from ....workload import SGD, Adam, Part, Workload
from ..building import build, evaluating, find_parts, seed_everything
from ..tensors import map_tensors, tensors_in
from ..trainer import TorchTrainer
from .tracer import Tracer, named_weights, on_meta

_IGNORED_LABEL = -100
_WATCHED_SAMPLES, _MAX_WATCHED_STEPS = 2, 4


class LossRecorder:
    """Stands in for the trainer, and only records the losses that a step passes to it."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []

    def update(self, part: Part, loss: Tensor) -> None:
        self.losses.append(loss)


@dataclass(frozen=True)
class Translation:
    """A workload with its traced model, its initial weights and some of its batches."""

    workload: Workload
    part: Part
    network: TracedModel
    weights: dict[str, Tensor]
    batches: list[Any]  # as they are read; for a stream of images, one batch of noise


def _noise(images: Images) -> tuple[Any, Any]:
    generator = np.random.default_rng(0)
    pixels = generator.integers(
        256, size=(images.batch, images.side, images.side, images.channels), dtype=np.uint8
    )
    return pixels, generator.integers(images.classes, size=images.batch)


def _draw_batches(workload: Workload) -> tuple[list[Any], Any]:
    """Return some batches as tensors, and the source that they came from."""
    seed_everything(workload.seed)
    source = workload.batches()
    fixed_batches = (
        source if isinstance(source, list) else [_noise(source)] if isinstance(source, Images) else None
    )
    return map_tensors(
        lambda tensor: tensor, fixed_batches or list(itertools.islice(source, RESIDENT_BATCHES))
    ), source


def _record(
    part: Part, weights: dict[str, Tensor], batch: Any, function: Callable[[Any], Any]
) -> tuple[Graph, Any]:
    batch = on_meta(batch)
    tracer = Tracer(part.module, weights, tensors_in(batch))
    with tracer.recording():
        result = function(batch)
        outputs = tensors_in(result)
    return tracer.graph(outputs), result


def _record_step(
    workload: Workload, part: Part, weights: dict[str, Tensor], batch: Any
) -> tuple[Graph, Graph, int]:
    preparation, prepared = _record(part, weights, batch, workload.prepare)
    recorder = LossRecorder()
    training, (items, _) = _record(
        part, weights, prepared, lambda inputs: (workload.step(inputs, recorder), recorder.losses)
    )
    if len(recorder.losses) != 1:
        raise UnsupportedError(
            f"its step makes {len(recorder.losses)} updates, and only one can be translated"
        )
    return preparation, training, int(items)


def _record_evaluation(
    workload: Workload, part: Part, weights: dict[str, Tensor], batch: Any
) -> Graph | None:
    """Trace `predict`. Return None if it gives no single output, or if the default `predict` fails."""
    prepared = _record(part, weights, batch, workload.prepare)[1]
    try:
        with evaluating(part.module):
            graph = _record(part, weights, prepared, workload.predict)[0]
    except (TypeError, RuntimeError, KeyError, AttributeError):
        if type(workload).predict is not Workload.predict:
            raise
        return None
    return graph if len(graph.outputs) == 1 else None


def _state(workload: Workload, part: Part) -> list[Any]:
    """Return the state that a step could change for the next step. A graph would not repeat such a change."""
    holders = (workload, *part.module.modules())
    scalar_types = (bool, int, float, str)
    return [
        [
            {
                name: value if isinstance(value, scalar_types) else id(value)
                for name, value in vars(holder).items()
            }
            for holder in holders
        ],
        [weight._version for weight in named_weights(part.module).values()],
        random.getstate(),
        np.random.get_state()[1].tolist(),  # type: ignore[index]
        np.random.get_state()[2],  # type: ignore[index]
    ]


def translate(spec: Spec) -> Translation:
    """Build a workload on the CPU and trace it. Raise UnsupportedError if it cannot be translated."""
    workload = build(dataclasses.replace(spec, loader="fast"), RankPlacement(), torch.device("cpu"))
    parts = find_parts(workload)
    if len(parts) != 1:
        raise UnsupportedError(f"it trains {len(parts)} parts, and only a workload of one can be translated")
    [(part, name)] = parts.items()
    if not isinstance(part.optimizer, (SGD, Adam)) or part.schedule:
        raise UnsupportedError(
            "only trainmark.api's SGD, Adam and AdamW are translated, and no learning-rate schedule"
        )
    weights = dict(named_weights(part.module))
    batches, source = _draw_batches(workload)
    state = _state(workload, part)
    if not tensors_in(batches):
        _record_step(workload, part, weights, batches[0])
        raise UnsupportedError("its step makes its own input, which must come from batches()")
    shapes = {tuple(tensor.shape for tensor in tensors_in(batch)) for batch in batches}
    first, second = (_record_step(workload, part, weights, batch) for batch in (batches[0], batches[-1]))
    if not isinstance(source, (list, Images)) and not spec.resident:
        raise UnsupportedError(
            "PyTorch streams its input; let batches() return a list, or the images of --data"
        )
    if len(shapes) > 1:
        raise UnsupportedError("its batches differ in shape")
    if first != second or state != _state(workload, part) or workload.period != 1:
        raise UnsupportedError(
            "its step keeps state or draws random numbers, so it may change from one step to the next"
        )
    preparation, training, items = first
    has_labels = any(node.operator in ("cross_entropy", "likelihood") for node in training.nodes)
    if has_labels and any(
        (tensor == _IGNORED_LABEL).any() for tensor in tensors_in(batches) if tensor.dtype == torch.int64
    ):
        raise UnsupportedError(f"there is no translation for ignoring the label {_IGNORED_LABEL}")
    needed = training.needed()
    network = TracedModel(
        part=name,
        recipe=Recipe(
            type(part.optimizer).__name__,
            clip_norm=part.clip_norm,
            clip_value=part.clip_value,
            **dataclasses.asdict(part.optimizer),
        ),
        items=items,
        trained=[name for name, weight in weights.items() if weight.requires_grad and name in needed],
        preparation=preparation,
        training=training,
        evaluation=_record_evaluation(workload, part, weights, batches[0]),
        stream={"side": source.side, "channels": source.channels} if isinstance(source, Images) else None,
        details=as_json({**workload.details, **workload.given_params.evidence}),
    )
    if spec.tests_accuracy and not (network.evaluation and network.stream):
        raise UnsupportedError("an accuracy needs the images of --data, and predict() to score them")
    return Translation(workload, part, network, weights, batches)


def as_arrays(batches: Sequence[Any]) -> list[list[Any]]:
    """Return each batch as a flat list of NumPy arrays."""
    return [[tensor.detach().numpy() for tensor in tensors_in(batch)] for batch in batches]


def save(translation: Translation, folder: Path) -> None:
    """Write the traced model, its initial weights and the batches of process 0 to a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    translation.network.save(folder)
    arrays = {name: weight.detach().numpy() for name, weight in translation.weights.items()}
    files.save_arrays(folder / files.WEIGHTS_FILE, arrays)
    files.save_batches(files.batches_file(folder, 0), as_arrays(translation.batches))


def _watch_gradients(translation: Translation, spec: Spec) -> Gradients | None:
    """Train the workload in PyTorch until its gradients are ample, for a few steps at most.

    A compiled step of JAX or TensorFlow keeps its gradients to itself. These steps take only a few samples,
    since a large network is slow on a CPU, and whole batches only if those give no gradient.
    """
    workload, found = translation.workload, None
    trainer = TorchTrainer(workload, dataclasses.replace(spec, tuning="plain"))

    def watch(take: Callable[[Any], Any]) -> Gradients | None:
        for batch in itertools.islice(itertools.cycle(translation.batches), _MAX_WATCHED_STEPS):
            with trainer.watching_gradients():
                trainer.step(workload.prepare(take(batch)), trainer)
            [gradients] = trainer.gradients(SingleProcess())
            if gradients and gradients.is_ample:
                break
        return gradients

    with contextlib.suppress(Exception):  # not every step can take a part of its batch
        found = watch(lambda batch: workload.split(batch, 0, min(_WATCHED_SAMPLES, spec.batch)))
    return found if found and found.trained else watch(lambda batch: batch)


def trace(spec: Spec, folder: Path, processes: int) -> Nothing:
    """Write the traced model, its initial weights, and the batches that PyTorch would give each process."""
    translation = translate(spec)
    save(translation, folder)
    for process in range(1, 1 if translation.network.stream else min(processes, files.MAX_BATCH_FILES)):
        translation.workload.seed = RankPlacement(process).input_seed(spec.seed)
        files.save_batches(
            files.batches_file(folder, process), as_arrays(_draw_batches(translation.workload)[0])
        )
    TraceOrigin(_watch_gradients(translation, spec), imports.local_modules("workload")).save(folder)
    return Nothing()
