"""The checks that only a script needs. It owns its loop, so less can be taken for granted of it."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainmark.worker.protocol import FP8, Measurement
from trainmark.worker.script.records import ScriptEvidence

# A model keeps its attention and its last layer in a wider type.
MIN_FP8_SHARE = 0.5
# Of the gradients' size in half precision. It leaves room for compression, but not for a loss that is logged.
MIN_SENT_SHARE = 0.01
_MIN_SENT_BYTES = 64
_SHARDING_COLLECTIVES = ("allgather", "all_gather", "reduce_scatter")
_PASSING_COLLECTIVES = ("send", "alltoall", "all_to_all")


def evidence_of(measurement: Measurement) -> ScriptEvidence:
    return ScriptEvidence(**measurement.details)


def precision_shares(measurements: Sequence[Measurement]) -> dict[str, float]:
    """Return each precision's share of the arithmetic of all processes, the largest first."""
    flops: collections.Counter[str] = collections.Counter()
    for measurement in measurements:
        flops.update(measurement.arithmetic[-1].by_precision)
    return {name: count / flops.total() for name, count in flops.most_common()}


def describe_precisions(measurements: Sequence[Measurement]) -> str:
    """Return words such as "97% in bf16 and 3% in fp32"."""
    shares = precision_shares(measurements)
    return " and ".join(f"{share:.0%} in {name}" for name, share in shares.items() if share >= 0.005)


def precision_that_ran(evidence: Mapping[str, Any]) -> str | None:
    """Return the main precision in a case's evidence, if it is a script's of which none was asked."""
    shares = evidence.get("precision", {}).get("shares", {})
    return max(shares, key=shares.__getitem__, default=None)


def wrong_fp8(measurements: Sequence[Measurement]) -> Iterator[str]:
    if (share := precision_shares(measurements).get(FP8, 0.0)) < MIN_FP8_SHARE:
        yield f"the precision asked for was fp8, but only {share:.0%} of the arithmetic ran in it"


def idle_steps(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Yield a failure if the script's count of steps is more than its work."""
    if any(evidence_of(measurement).idle_steps for measurement in measurements):
        yield (
            "the script took an optimizer step with no matrix arithmetic since the one before; "
            "does it call step() twice for one batch?"
        )


def recompilations(measurements: Sequence[Measurement]) -> Iterator[str]:
    if any(after > before for before, after in (each.compiled_graphs or (0, 0) for each in measurements)):
        yield "torch.compile kept compiling inside the timed window; do the shapes of the batches vary?"


def _least_bytes(measurement: Measurement) -> float:
    reached = sum(part.gradients.reached * part.timed_updates for part in measurement.parts if part.gradients)
    gradient_bytes = 2 * reached / measurement.window.steps
    return max(MIN_SENT_SHARE * gradient_bytes, min(_MIN_SENT_BYTES, gradient_bytes))


def _sent(measurement: Measurement, collectives: tuple[str, ...] = ("",)) -> float:
    by_name = evidence_of(measurement).sent_bytes
    return sum(sent for name, sent in by_name.items() if name.startswith(collectives))


def _divides_model(measurement: Measurement) -> bool:
    """Return whether a rank shows that it holds only a part of the model, as in FSDP or a pipeline."""
    if _sent(measurement, _PASSING_COLLECTIVES):
        return True
    if evidence_of(measurement).has_sharded_weights:
        return _sent(measurement) > _MIN_SENT_BYTES
    # A gather of a few metrics must not pass for one of weights.
    return _sent(measurement, _SHARDING_COLLECTIVES) > 25 * _least_bytes(measurement)


def parameters_equal(ranks: int, measurements: Sequence[Measurement]) -> bool | None:
    """Return whether the ranks ended with the same weights, or None if they are not meant to."""
    is_equal = len({tuple(part.checksum for part in each.parts) for each in measurements}) == 1
    return None if ranks == 1 or (not is_equal and all(map(_divides_model, measurements))) else is_equal


def separate_ranks(ranks: int, measurements: Sequence[Measurement]) -> Iterator[str]:
    """Yield a failure unless the script's ranks are the case's, and train one model together.

    Equal weights do not show that: ranks with one seed and one input get them without exchanging anything.
    """
    sizes = {evidence_of(measurement).world_size or 1 for measurement in measurements}
    if ranks > 1 and sizes == {1}:
        yield (
            f"the script made no process group of its {ranks} ranks, so each trained alone; "
            "it must call init_process_group, as under torchrun"
        )
    elif sizes != {ranks}:
        yield (
            f"the script's process group has {max(sizes - {ranks})} ranks where {ranks} were asked for; "
            "let it take them from torchrun's variables, and give --ranks"
        )
    elif ranks > 1 and (is_equal := parameters_equal(ranks, measurements)) is not None:
        if (sent := min(map(_sent, measurements))) < min(map(_least_bytes, measurements)) or not sent:
            yield (
                f"a rank sent only {sent:,.0f} bytes in a step, so the ranks do not exchange gradients; "
                "is the DistributedDataParallel wrapper called, rather than its module?"
            )
        elif not is_equal:
            yield "the ranks ended with different weights, so they did not train one model"
