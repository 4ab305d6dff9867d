"""`--tuning max`: tries each technique, and keeps those whose losses match the losses of eager mode."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, Callable

from .... import failures
from ....protocol import COMPILED_OPTIMIZER, COMPILED_STEP, CUDA_GRAPH, FlopCounts, Maximised, Spec, Technique
from ....status import Status
from ....trial import evidence
from ....trial.loop import MAX_STEPS_TO_SETTLE, Feed, Loop, ResidentFeed
from ....workload import Workload
from .. import compat
from ..process_group import TorchPeers
from ..trainer import Step, TorchTrainer
from . import techniques
from .cuda_graph import NotStaticError, Replayer
from .snapshot import Snapshot
from .techniques import NotApplicableError, Subject

CHECKED_PERIODS = 4
# By precision: the share by which rounding moves a number, and that by which any two losses may differ.
_ROUNDING = {"fp32": 2**-21, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8, "fp8": 2**-8}
_MIN_TOLERANCE = {"fp32": 0.001, "tf32": 0.005, "fp16": 0.005, "bf16": 0.02, "fp8": 0.02}
_ROUNDING_MARGIN = 4
_TIMING_SECONDS, _TIMING_REPEATS = 0.1, 3
_MAX_WAIT_SECONDS = 120.0
_TECHNIQUES: dict[str, Callable[[Subject, Step], contextlib.AbstractContextManager[Step]]] = {
    COMPILED_STEP: techniques.compiled_step,
    COMPILED_OPTIMIZER: techniques.compiled_optimizer,
    CUDA_GRAPH: techniques.cuda_graph,
}


def _cause(error: Exception) -> str:
    status, text = failures.classify(error)
    return "it ran out of memory" if status == Status.OOM else f"it failed with {text}"


class _Maximiser:
    """Tries the techniques in turn. Its `loop` runs the step with those that have been kept so far."""

    def __init__(self, subject: Subject, loop: Loop, snapshot: Snapshot) -> None:
        self._subject, self._snapshot, self.loop = subject, snapshot, loop
        self._scales: list[float] | None = None
        self._step_seconds: float | None = None
        self.compile_seconds = 0.0

    def _check_loop(self, step: Step) -> Loop:
        return dataclasses.replace(self.loop, step=step, feed=ResidentFeed(self._subject.batches))

    def _settle_loss_scale(self) -> None:
        """Find loss scales at which no update is skipped.

        Skipped updates would prove nothing, and an update that only one side skips would make the losses
        differ.
        """
        trainer, loop = self._subject.trainer, self._check_loop(self.loop.step)
        for _ in range(MAX_STEPS_TO_SETTLE if self._snapshot.scales() else 0):
            loop.run(loop.period)
            if all(loop.peers.gather(trainer.settled())):
                break
        self._scales = [scale / evidence.SCALE_HEADROOM for scale in self._snapshot.scales()]

    def _losses(self, step: Step, perturbation: float = 0.0) -> list[float | None]:
        self._snapshot.restore(self._scales)
        if perturbation:
            self._snapshot.perturb(perturbation)
        self._snapshot.restore_random_numbers()
        self._check_loop(step).run(len(self._subject.batches))
        losses = [
            loss
            for part_trainer in self._subject.trainer.learners.values()
            for loss in part_trainer.take_losses()
        ]
        return [loss if math.isfinite(loss) else None for loss in losses]

    def _reference(self) -> Maximised:
        """Return the eager losses, and the tolerance for a technique's losses.

        Training amplifies rounding errors, by a different factor in each model, so that factor is measured.
        """
        precision = self._subject.spec.precision
        self._settle_loss_scale()
        eager, rounded = self._losses(self.loop.step), self._losses(self.loop.step, _ROUNDING[precision])
        pairs = [
            (loss, other) for loss, other in zip(eager, rounded) if loss is not None and other is not None
        ]
        spread = max((abs(loss - other) for loss, other in pairs), default=0.0)
        size = max((abs(loss) for loss, _ in pairs), default=0.0)
        return Maximised(eager, _MIN_TOLERANCE[precision] * size + _ROUNDING_MARGIN * spread, [])

    def _time_step(self, step: Step) -> float:
        loop = self._check_loop(step)
        steps = math.ceil(_TIMING_SECONDS / max(loop.peers.gather(loop.pace(1))))
        return float(max(loop.peers.gather(min(loop.pace(steps) for _ in range(_TIMING_REPEATS)))))

    def _is_slower(self, step: Step) -> bool:
        """Return whether this step is slower than the best so far. It is timed only on a CPU.

        There, compiled code can be slower than the libraries' kernels, and there are no kernel launches to
        save.
        """
        if self._step_seconds is None:
            return False
        seconds = self._time_step(step)
        is_slower, self._step_seconds = seconds > self._step_seconds, min(seconds, self._step_seconds)
        return is_slower

    def _failed_on_all_ranks(self, name: str) -> bool:
        spec, peers = self._subject.spec, self.loop.peers
        if spec.ranks == 1 or not isinstance(peers, TorchPeers):
            return True
        return peers.all_arrive(f"{name} failed", min(_MAX_WAIT_SECONDS, spec.timeout_seconds / 10))

    def _try(self, name: str, reference: Maximised, kept: contextlib.ExitStack) -> Technique:
        losses: list[float | None] = []
        trainer = self._subject.trainer
        step, reason, graphs, start = self.loop.step, None, compat.compiled_graphs(), time.perf_counter()
        with contextlib.ExitStack() as trying:
            try:
                step = trying.enter_context(_TECHNIQUES[name](self._subject, step))
                losses = self._losses(step)
                self.compile_seconds += time.perf_counter() - start
                # Half of those steps came before the capture. cuDNN's dropout cannot be made to repeat.
                if name == CUDA_GRAPH and not any(rnn.dropout for rnn in trainer.recurrent_layers):
                    losses = self._losses(step)
                if name != CUDA_GRAPH and compat.compiled_graphs() == graphs:
                    reason = "torch.compile compiled nothing"
                elif not reference.agrees(losses):
                    reason = "its losses differ from the eager ones"
            except (NotApplicableError, NotStaticError) as error:
                reason = str(error)
            except Exception as error:
                if not self._failed_on_all_ranks(name):
                    raise  # the other ranks wait in a collective, and cannot leave it
                reason = _cause(error)
            reason = next(filter(None, self.loop.peers.gather(reason)), None)  # all processes decide the same
            if not reason and self._is_slower(step):
                reason = "it was slower here"
            if not reason:
                kept.push(trying.pop_all())
                self.loop = dataclasses.replace(self.loop, step=step)
        gc.collect()  # a traceback holds the activations of a step that failed
        return Technique(name, reason, losses)

    def apply(self, kept: contextlib.ExitStack) -> Maximised:
        """Try every technique, roll training back to its start, and return the results.

        The techniques that passed stay in effect until `kept` is closed.
        """
        reference = self._reference()
        if self._subject.trainer.device.type == "cpu":
            self._step_seconds = self._time_step(self.loop.step)
        tried = [self._try(name, reference, kept) for name in _TECHNIQUES]
        self._snapshot.restore()
        self._snapshot.restore_random_numbers()
        if isinstance(self.loop.step, Replayer):
            self.loop.step.is_closed_to_new_shapes = True
        return dataclasses.replace(reference, techniques=tried)


class InitialState:
    """The state of training before its first step, to which `maximised` rolls back."""

    def __init__(self, spec: Spec, workload: Workload, trainer: TorchTrainer, feed: Feed) -> None:
        self._spec, self._workload, self._trainer = spec, workload, trainer
        self._snapshot = Snapshot(workload, trainer)
        self._batches: Iterator[Any] | None = None
        if isinstance(feed, ResidentFeed):  # rewinding a stream would give its window input for free
            feed.batches, self._batches = itertools.tee(feed.batches)

    def _why_no_rollback(self, loop: Loop) -> str | None:
        if loop.is_rollout:
            return "a rollout's environments cannot be rolled back to check its losses"
        if any(
            each.has_host_state and each.has_wrapped_optimizer for each in self._trainer.learners.values()
        ):
            return (
                "the strategy wraps an optimizer or a schedule that cannot be rolled back to check its losses"
            )
        return None

    @contextlib.contextmanager
    def maximised(self, loop: Loop, flop_counts: FlopCounts, facts: dict[str, Any]) -> Iterator[Loop]:
        """Yield the loop with each technique that passes, and add fields of the `Measurement` to `facts`."""
        if reason := self._why_no_rollback(loop):
            facts["maximised"] = Maximised([], 0.0, [Technique(name, reason) for name in _TECHNIQUES])
            self._trainer.applied["techniques"] = []
            yield loop
            return
        batches = list(itertools.islice(loop.feed.batches, CHECKED_PERIODS * loop.period))
        loop.feed.batches, self._batches = self._batches or loop.feed.batches, None
        resident = loop.feed.resident if isinstance(loop.feed, ResidentFeed) else []
        subject = Subject(self._spec, self._workload, self._trainer, flop_counts, batches, resident)
        maximiser = _Maximiser(subject, loop, self._snapshot)
        with contextlib.ExitStack() as kept:
            facts["maximised"] = maximised = maximiser.apply(kept)
            facts["compile_seconds"] = maximiser.compile_seconds or None
            self._trainer.applied["techniques"] = maximised.applied
            if {COMPILED_STEP, COMPILED_OPTIMIZER} & set(maximised.applied):
                self._trainer.applied["compiler"] = "torch.compile"
            batches.clear()
            maximiser.loop.run(1)  # replaces the step whose FLOPs were counted, which was rolled back
            yield maximiser.loop
            if isinstance(step := maximiser.loop.step, Replayer):
                facts["peak_device_bytes"] = max(facts["peak_device_bytes"], step.peak_bytes)
                facts["costliest_operators"] = {}  # a profile finds no operator behind a replay's kernels
