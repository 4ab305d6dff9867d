"""Leaves out results that only repeat another, so that one run never counts as several rounds."""

import re
from collections.abc import Callable, Sequence

from trainmark.importers.logs import hf_trainer, mllog
from trainmark.store.artifacts.observations import Observation
from trainmark.worker.status import Status

_UNDER_MLPERF = ("megatron", "torchtitan", hf_trainer.TOOL)
_OF_CHECKPOINT = re.compile(r"(.*)/checkpoint-\d+/trainer_state\.json")


def without_inner_logs(found: Sequence[Observation]) -> list[Observation]:
    """Return one file's results. MLPerf's events stand for the output of the trainer that logged them."""
    if any(observation.tool == mllog.TOOL for observation in found):
        return [observation for observation in found if observation.tool not in _UNDER_MLPERF]
    return list(found)


def _worth(observation: Observation) -> tuple[bool, ...]:
    """Order two forms of one run: a fault must not be lost, and then the one that says more is better."""
    return (
        observation.status != Status.OK,
        bool(observation.workload),
        bool(observation.metric_units or observation.global_batch),
        str(observation.fingerprint).startswith("json"),
    )


def without_repeats(found: Sequence[Observation], say: Callable[[str], None]) -> list[Observation]:
    """Keep one of a run's printed and saved results, and drop the states of a finished run's checkpoints."""
    left_out: set[int] = set()
    unpaired: dict[tuple[str, str, str], list[Observation]] = {}
    finished = {observation.source for observation in found if observation.rate}
    for observation in found:
        checkpoint = _OF_CHECKPOINT.fullmatch(observation.source)
        if (
            checkpoint
            and not observation.rate
            and any(name.startswith(f"{checkpoint[1]}/") for name in finished)
        ):
            left_out.add(id(observation))
            say(f"{observation.source} is left out, since a checkpoint's state has no rate of training.")
        elif observation.fingerprint:
            form, _, figures = observation.fingerprint.partition(" ")
            if others := unpaired.get((observation.tool, "text" if form == "json" else "json", figures)):
                repeat, kept = sorted((observation, others.pop()), key=_worth)
                left_out.add(id(repeat))
                say(f"{repeat.source}:{repeat.line} is left out, since it is the same run as {kept.source}.")
            else:
                unpaired.setdefault((observation.tool, form, figures), []).append(observation)
    return [observation for observation in found if id(observation) not in left_out]
