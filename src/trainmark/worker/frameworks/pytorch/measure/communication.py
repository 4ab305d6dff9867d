"""Describes what a rank sent to the other ranks during its timed window."""

from __future__ import annotations

from ....protocol import CommunicationStats, FlopCounts, PartEvidence, Spec, as_json
from ....trial.link import PROBE_BYTES, all_reduce_bytes
from ....trial.window import Timed
from ..trainer import TorchTrainer
from .link import measure_link


def describe_exchange(
    spec: Spec, trainer: TorchTrainer, inspected: FlopCounts, timed: Timed, parts: list[PartEvidence]
) -> CommunicationStats:
    """Return the bytes that this rank sends per step, and measure the link between the ranks.

    They are those of an inspected step, with the bytes that only the strategies can see. Messages whose size
    depends on the batch count with their mean size in the timed window.
    """
    part_trainers, window = list(trainer.learners.values()), timed.window
    untypical = inspected.varying_bytes - timed.varying_bytes / window.steps
    unseen = sum(
        part_trainer.strategy.unseen_bytes(part_trainer.weights) * part.timed_updates / window.steps
        for part_trainer, part in zip(part_trainers, parts)
    )
    return CommunicationStats(
        trains_one_model=all(part_trainer.strategy.trains_one_model for part_trainer in part_trainers),
        gradient_bytes=sum(
            weight.numel() * weight.element_size()
            for part_trainer in part_trainers
            for weight in part_trainer.weights
        ),
        bytes_per_step=inspected.sent_bytes + all_reduce_bytes(unseen - untypical, spec.ranks),
        link=measure_link(trainer.device, PROBE_BYTES[spec.size]),
        counted_bytes=timed.counted_bytes,
        details={part_trainer.name: as_json(part_trainer.strategy.details) for part_trainer in part_trainers},
    )
