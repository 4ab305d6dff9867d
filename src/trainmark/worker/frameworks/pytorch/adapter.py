"""The trial adapter for PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
import socket
from collections.abc import Iterator
from typing import Any, Callable

import torch

from ... import imports
from ...data.image_loader import Images
from ...graphs.analysis import saved_model
from ...protocol import (
    COMPILING_TUNINGS,
    BadInputError,
    FlopCounts,
    Mode,
    PartEvidence,
    RankInfo,
    RankPlacement,
    Rendezvous,
    Spec,
    as_json,
    is_file_name,
)
from ...strategies import horovod_init
from ...strategies.horovod_init import HorovodPeers
from ...trial.accuracy import Evaluator
from ...trial.calibration import Products
from ...trial.control_plane import SingleProcess
from ...trial.loop import Loop, Peers, ResidentFeed
from ...trial.window import Timed
from ...workload import Workload
from . import compat, devices, inference
from .building import build, evaluating, seed_everything
from .export.tracer import named_weights
from .fastest.search import InitialState
from .input.feed import StreamedFeed, open_feed
from .measure import profiling
from .measure.communication import describe_exchange
from .measure.flop_counter import FlopCounter
from .measure.matmul import matmul_methods
from .process_group import TorchPeers
from .streams import step_clock
from .tensors import map_tensors, tensors_in
from .trainer import TorchTrainer

_MAX_SOLO_SECONDS = 10.0
_MORE_WATCHED_STEPS = 8


def assemble(
    spec: Spec, placement: RankPlacement, device: torch.device
) -> tuple[Workload, TorchTrainer, ResidentFeed | StreamedFeed]:
    """Build a workload with its trainer and its input."""
    workload = build(spec, placement, device)
    trainer = TorchTrainer(workload, spec)
    seed_everything(workload.seed)
    feed = open_feed(workload, spec.resident)
    if spec.data and not workload.opened_data:
        raise BadInputError(f"the workload was given --data, but never called open_{spec.data.kind}()")
    if spec.forward_only:
        with trainer.stepping():
            inference.fit_batch_norm(trainer.modules[0], next(feed.batches))
    return workload, trainer, feed


def count_step_flops(
    workload: Workload, trainer: TorchTrainer, batches: Iterator[Any], steps: int = 1
) -> FlopCounts:
    """Train for some steps while counting their arithmetic and their communication."""
    counter, total_items = FlopCounter(workload.device, trainer.is_in_own_optimizer), 0
    varying_before = trainer.count_varying_bytes()
    for batch in itertools.islice(batches, steps):
        products_before = counter.products
        with trainer.stepping(), counter:
            items = trainer.step(batch, trainer)
        least = 1 if trainer.tally.counts().steps == 1 else 0  # a later step may do nothing, and say so
        if not isinstance(items, numbers.Integral) or isinstance(items, bool) or items < least:
            raise BadInputError(
                f"step() must return the number of items as a positive int, not {items!r:.40}"
            )
        total_items += int(items)
        trainer.tally.note_inspected(int(items), counter.products > products_before)
    trainer.synchronize()
    for part_trainer in trainer.learners.values():
        part_trainer.release_loss_buffers()
    device_ids = {str(workload.device): devices.identify(workload.device).id}
    by_device = {device_ids.get(name, name): flops for name, flops in counter.by_device.items()}
    modes = devices.fp32_modes(workload.device)
    return FlopCounts(
        dict(counter.by_precision),
        by_device,
        modes,
        sent_bytes=counter.sent_bytes / steps,
        varying_bytes=(trainer.count_varying_bytes() - varying_before) / steps,
        items=total_items,
        recomputed_flops=counter.recomputed_flops,
        operators=counter.operators / steps,
        products=counter.products / steps,
        reads_device=counter.reads_device,
        sent_by_parallelism=(
            {kind: sent / steps for kind, sent in counter.sent_by_parallelism.items()}
            if trainer.has_layout
            else {}
        ),
    )


class TorchAdapter:
    """Implements `trial.run.Adapter` for PyTorch."""

    def __init__(self, spec: Spec, placement: RankPlacement) -> None:
        self._spec, self._placement = spec, placement
        self._device = devices.make(spec.device, placement.device_index)
        self._applied = devices.configure(
            self._device, spec.precision, placement.threads, spec.tuning, spec.cudnn
        )
        self._peers: TorchPeers | HorovodPeers | SingleProcess = SingleProcess()
        self._flop_counts: list[FlopCounts] = []
        self.facts: dict[str, Any] = {}

    def connect(
        self, rendezvous: Rendezvous | None, listener: int | None
    ) -> tuple[Peers, RankInfo, list[RankInfo]]:
        spec, placement, identity = self._spec, self._placement, devices.identify(self._device)
        this_rank = RankInfo(
            placement.process, placement.host, identity.id, socket.gethostname(), identity.pci_address
        )
        if spec.uses_horovod and (spec.ranks == 1 or not rendezvous):
            self._peers = HorovodPeers()
        elif rendezvous:
            self._peers = TorchPeers(spec, placement, self._device, rendezvous, listener)
        members = [RankInfo(**member) for member in self._peers.gather(dataclasses.asdict(this_rank))]
        if spec.uses_horovod and isinstance(self._peers, TorchPeers):
            horovod_init.join(spec, self._peers, placement.process, members)
        return self._peers, this_rank, members

    def build(self) -> None:
        self._workload, self._trainer, self._feed = assemble(self._spec, self._placement, self._device)
        # Only trainmark's own probes may time themselves.
        is_built_in = not is_file_name(self._spec.definition)
        self._own_window = getattr(self._workload, "time_window", None) if is_built_in else None

    def _count_flops(self, steps: int = 1) -> FlopCounts:
        if self._own_window:  # it has no arithmetic, and a step can take a minute
            return FlopCounts({}, {}, {})
        return count_step_flops(self._workload, self._trainer, self._feed.batches, steps)

    def take_first_step(self) -> None:
        is_max = self._spec.tuning == "max"
        self._initial_state = (
            InitialState(self._spec, self._workload, self._trainer, self._feed) if is_max else None
        )
        with self._trainer.watching_gradients():
            self._flop_counts.append(self._count_flops())

    @property
    def _source(self) -> Any:
        return self._feed.source if isinstance(self._feed, StreamedFeed) else None

    def _predict(self, batch: Any) -> Any:
        with contextlib.ExitStack() as modes, torch.no_grad(), self._trainer.stepping():
            for part in self._trainer.learners:
                modes.enter_context(evaluating(part.module))
            placed = map_tensors(lambda tensor: tensor.to(self._workload.device), batch)
            return self._workload.predict(self._workload.prepare(placed)).float().cpu().numpy()

    def _recent_loss(self, updates: int) -> float | None:
        return next(iter(self._trainer.learners.values())).recent_loss(updates)

    def evaluator(self) -> Evaluator:
        images = self._source if isinstance(self._source, Images) else None
        return Evaluator(images, self._predict, self._recent_loss)

    @contextlib.contextmanager
    def _compiled(self, loop: Loop) -> Iterator[Loop]:
        self._trainer.applied["compiler"] = "torch.compile"
        with self._trainer.compiled():
            self.facts["compile_seconds"] = loop.pace(loop.period) * loop.period
            yield loop

    def tuned_loop(self) -> contextlib.AbstractContextManager[Loop]:
        waits = self._trainer.is_inference  # for each step's result, so the host's clock times the steps
        self._eager_loop = loop = Loop(
            self._trainer.step,
            self._trainer,
            self._feed,
            self._peers,
            self._workload.period,
            self._workload.is_rollout,
            has_batch_workers=self._source is not None and self._spec.loader == "stock",
            has_queue=devices.has_streams(self._device) and not waits,
            step_clock=None if waits else step_clock(self._device),
            own_window=self._own_window,
        )
        if self._initial_state:
            return self._initial_state.maximised(loop, self._flop_counts[0], self.facts)
        return self._compiled(loop) if self._spec.tuning == "compiled" else contextlib.nullcontext(loop)

    def held_device_bytes(self) -> int | None:
        return devices.held_memory_bytes(self._device)

    def note_window_edge(self) -> None:
        """Count the compiled graphs, so that the driver can tell if the window included compilation."""
        if self._spec.tuning in COMPILING_TUNINGS:
            self.facts["compiled_graphs"] = (*self.facts.get("compiled_graphs", ()), compat.compiled_graphs())

    def part_evidence(self, updates_in_slices: list[int] | None) -> list[PartEvidence]:
        counts_steps = self._spec.steps is not None
        parts = [
            part_trainer.evidence(counts_steps, updates_in_slices[index] if updates_in_slices else None)
            for index, part_trainer in enumerate(self._trainer.learners.values())
        ]
        updates = [part.timed_updates + part.updates_outside_slices for part in parts]
        self._inspected_steps = self._trainer.tally.steps_to_inspect(self._workload.period, updates)
        return parts

    def peak_device_bytes(self) -> int | None:
        return devices.peak_memory_bytes(self._trainer.device)

    def save_weights(self) -> None:
        """Save the trained weights from process 0.

        Every rank must call this, because sharded weights have to be gathered.
        """
        batch, part_trainers, weights = next(self._feed.batches), self._trainer.learners, {}
        for part, part_trainer in part_trainers.items():
            prefix = f"{part_trainer.name}." if len(part_trainers) > 1 else ""
            for name, weight in named_weights(part.module).items():
                whole = part_trainer.strategy.whole(weight)
                if self._placement.process == 0:  # or a host would hold the model once for each of its ranks
                    weights[prefix + name] = whole.detach().float().cpu().numpy()
        if self._placement.process == 0:
            examples = [tensor.cpu().numpy() for tensor in tensors_in(batch)] if self._spec.network else []
            saved_model.keep(self._spec, weights, examples)

    def profile(self, run_steps: Callable[[], None], path: str) -> None:
        self.facts["costliest_operators"] = profiling.record(run_steps, self._trainer.device, path)

    def _solo_step_seconds(self, steps: int) -> float | None:
        """Time this rank's step without communication, which otherwise hides which rank is the slowest."""
        if not self._trainer.stop_exchanging() or any(self._peers.gather(self._count_flops().sent_bytes)):
            return None
        self._eager_loop.pace(1)
        self._peers.gather(None)
        return self._eager_loop.pace(max(2, steps))

    def _inspect_training(self) -> None:
        """Run instrumented steps of every kind that the window had, and note which weights they train."""
        trainer, period, parts = self._trainer, self._workload.period, self.facts["parts"]
        with trainer.watching_gradients():
            self._flop_counts.append(self._count_flops(max(self._peers.gather(self._inspected_steps))))
            self.facts["step_counts"] = trainer.tally.counts()
            gradients = trainer.gradients(self._peers)
            if not all(self._peers.gather(all(found.is_ample for found in gradients if found))):
                # Other steps may use other weights.
                self._eager_loop.pace(max(_MORE_WATCHED_STEPS, period))
                gradients = trainer.gradients(self._peers)
        self.facts["parts"] = [
            dataclasses.replace(part, gradients=found) for part, found in zip(parts, gradients)
        ]

    def _inspect_inference(self) -> None:
        """Run a period of instrumented steps, and note whether the modules' outputs are finite."""
        watch = inference.OutputWatch(self._trainer.modules)
        with watch.watching():
            self._flop_counts.append(self._count_flops(self._workload.period))
        self.facts.update(step_counts=self._trainer.tally.counts(), inference=watch.evidence())

    def inspect_step(self, timed: Timed) -> None:
        """Count the FLOPs of the step again, after the timed window.

        With several ranks, also measure their communication, and each rank's step time without it.
        """
        spec, window, parts = self._spec, timed.window, self.facts["parts"]
        if self._trainer.is_inference:
            self._inspect_inference()
            return
        self._inspect_training()
        if spec.ranks == 1 or not parts or spec.mode is Mode.FIXED_ITERATIONS:
            return
        self.facts["exchange"] = describe_exchange(spec, self._trainer, self._flop_counts[-1], timed, parts)
        # CUDA's tracing stays attached after a profile, and slows that rank's launches.
        if spec.tuning not in COMPILING_TUNINGS and not (spec.profile and self._device.type == "cuda"):
            steps = min(window.steps // 4, round(_MAX_SOLO_SECONDS * window.steps / window.seconds))
            self.facts["solo_step_seconds"] = self._solo_step_seconds(steps)

    @property
    def _has_flops(self) -> bool:
        return bool(self._flop_counts[-1].by_precision)

    def matmul_methods(self) -> dict[str, Products]:
        if (self.facts["parts"] or self._trainer.is_inference) and self._has_flops:
            return matmul_methods(self._device, self._spec.precision)
        return {}

    def after_calibration(self, timed: Timed) -> None:
        """Do nothing, because `inspect_step` has already measured the link."""

    def describe(self) -> dict[str, Any]:
        spec, device = self._spec, self._device
        backend = "horovod" if spec.uses_horovod else self._peers.backend
        return {
            "device_model": devices.identify(device).model,
            "threads": torch.get_num_threads(),
            "arithmetic": self._flop_counts,
            "emulated": self._has_flops and devices.support(device, spec.precision) == "emulated",
            "applied": {**self._applied, **self._trainer.applied, "backend": backend},
            "details": as_json({**self._workload.details, **self._workload.given_params.evidence}),
            "kernels": devices.kernels(device.type),
            "imports": imports.describe(lists_packages=self._placement.process == 0),
        }

    def disconnect(self) -> None:
        if self._spec.uses_horovod:
            horovod_init.horovod().shutdown()  # MPI takes a rank that leaves without this for a crash
        if isinstance(self._peers, TorchPeers):
            self._peers.leave()
