"""Judges whether a case's params had an effect, from the values that its workload read."""

from collections.abc import Sequence

from trainmark.plan.cases import Case
from trainmark.worker.params import EVIDENCE_KEY, split_params
from trainmark.worker.protocol import Measurement


def values_read(measurements: Sequence[Measurement]) -> dict[str, object]:
    """Return the params that any process of a trial read, each in the type of its default."""
    return {
        name: value
        for measurement in measurements
        for name, value in measurement.details.get(EVIDENCE_KEY, {}).items()
    }


def unread(case: Case, measurements: Sequence[Measurement]) -> list[str]:
    """Return a failure for each param of the case that its workload never read."""
    read = values_read(measurements)
    return [
        f'the workload never called self.param("{name}", ...), so {name}={value} had no effect'
        for name, value in split_params(case.axes.params).items()
        if name not in read
    ]
