"""The training loss that a case reached."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis import stats
from trainmark.analysis.stats import Estimate
from trainmark.plan.cases import Case
from trainmark.store.records import Trial

_MAX_EXPONENT = 700.0


@dataclass(frozen=True)
class Loss:
    """The final training loss of one part of a model.

    It is the mean over the ranks and over the last tenth of the updates, and then the median over the rounds.
    """

    part: str
    updates: int | None  # counted from the first. None without --steps, when the clock decides how many
    loss: Estimate
    perplexity: Estimate | None


def summarise(case: Case, trials: Sequence[Trial]) -> list[Loss]:
    """Return the loss of each part for which every trial recorded one."""
    if case.definition.is_script:  # its losses are its own
        return []
    found = []
    for index, first in enumerate(trials[0].measurements[0].parts):
        is_counted = first.loss_at_steps is not None
        rounds = [[measurement.parts[index] for measurement in trial.measurements] for trial in trials]
        values = [
            [part.loss_at_steps if is_counted else part.last_loss for part in parts] for parts in rounds
        ]
        if all(value is not None for rank_losses in values for value in rank_losses):
            losses = [statistics.fmean(value or 0.0 for value in rank_losses) for rank_losses in values]
            perplexities = [math.exp(min(loss, _MAX_EXPONENT)) for loss in losses]
            found.append(
                Loss(
                    first.name,
                    first.timed_updates if is_counted else None,
                    stats.median(losses),
                    stats.median(perplexities) if case.definition.has_perplexity else None,
                )
            )
    return found
