"""Finds the datasheet peak that a case's MFU divides by, or says why there is none."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis.known_cards import KnownCards
from trainmark.analysis.verification import MIN_PRECISION_SHARE
from trainmark.store.records import Run, Setup
from trainmark.worker.protocol import FP8, Measurement


@dataclass(frozen=True)
class Peak:
    """A GPU's datasheet peak FLOP/s in one precision."""

    card: str
    precision: str
    flops_per_second: float
    source: str | None
    from_site_file: bool


def _precision_used(measurements: Sequence[Measurement]) -> str | None:
    """Return the precision that nearly all counted FLOPs ran in, or None if they were mixed.

    The requested precision is not used, because it can be the framework's `default`.
    """
    flops: collections.Counter[str] = collections.Counter()
    for measurement in measurements:
        flops.update(measurement.arithmetic[-1].by_precision)
    return next((name for name in flops if flops[name] >= MIN_PRECISION_SHARE * flops.total()), None)


def mixes_fp8(measurements: Sequence[Measurement]) -> bool:
    """Return whether fp8 ran beside another precision, as it does in every model."""
    used = {
        name for rank in measurements for name, flops in rank.arithmetic[-1].by_precision.items() if flops
    }
    return FP8 in used and len(used) > 1


class Peaks:
    """The peaks of the devices of one run."""

    def __init__(self, run: Run, setup: Setup) -> None:
        self._device, self._site_cards, self._cards = setup.device, run.site_cards, KnownCards(run, setup)

    def find(self, measurements: Sequence[Measurement]) -> Peak | str:
        """Return the peak for the card and the precision that these ran in, or why there is none."""
        if self._device == "cpu":
            return "it ran on a CPU"
        if mixes_fp8(measurements):
            return "only the blocks' linear layers run in fp8 and the rest in bf16, so no single peak applies"
        found = self._cards.find_by_model(
            (rank.member.host, rank.member.device, rank.device_model) for rank in measurements
        )
        if isinstance(found, str):
            return found
        name, card = found
        if not (precision := _precision_used(measurements)):
            return "its arithmetic ran in a mix of precisions, so no single peak applies"
        if not (flops_per_second := card.peak_flops_per_second(precision)):
            return f"the table of cards has no {precision} peak for {name}"
        return Peak(name, precision, flops_per_second, card.source, name in self._site_cards)
