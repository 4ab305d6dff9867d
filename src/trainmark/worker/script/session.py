"""Takes a running script through a trial: warm up, time a window, watch some steps, and stop it."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
import socket
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, NoReturn

import torch
import torch.distributed as dist

from .. import imports
from ..frameworks.pytorch import compat, devices
from ..frameworks.pytorch.measure.matmul import matmul_methods
from ..host.machine import allowed_cpus, rdma_devices
from ..host.memory import peak_resident_bytes
from ..protocol import (
    BadInputError,
    Calibration,
    FlopCounts,
    Measurement,
    PartEvidence,
    RankInfo,
    RankPlacement,
    Spec,
    UnsupportedError,
    Window,
    WorldDigest,
)
from ..status import Phase
from ..trial.calibration import matmul_rate
from ..trial.loop import Peers, WarmUp
from . import weights
from .hooks import CallWatch, StepHooks, Tally
from .records import ScriptEvidence
from .timing import Steps, Timer
from .watching import StepWatch, stop_compiling

if TYPE_CHECKING:
    from .run import Conclude

_MAX_WINDOWS, _MIN_WINDOW_SHARE = 3, 0.5
_LEAD_IN_SHARE = 0.05
# Of so many watched steps the median counts, as an evaluation may fall into one.
_WATCHES = 3
_MAX_PERIOD = 16
_MAX_UPDATES_BETWEEN_STEPS = 200  # by any other optimizer than the first
_OWN_PROCESSES = (
    "the script starts its own training processes, whose steps trainmark cannot see. Let it take RANK, "
    "LOCAL_RANK and WORLD_SIZE from the environment, as under torchrun, and give --ranks; or run it as a "
    "suite's `command` with `starts_ranks = true`"
)


@dataclass(frozen=True)
class _Timed:
    """A timed window, and what the script did during it."""

    window: Window
    times: tuple[float, float]
    parts: dict[int, PartEvidence]  # by the key of their tally
    compiled_graphs: tuple[int, int]
    peak_device_bytes: int | None
    peak_host_bytes: int
    evaluations: int
    saves: int


class Session:
    """One process's trial. A step is one update by the optimizer that the script calls first."""

    def __init__(
        self,
        spec: Spec,
        placement: RankPlacement,
        words: list[str],
        peers: Peers,
        emit: Callable[..., None],
        conclude: Conclude,
    ) -> None:
        assert spec.command
        self._spec, self._placement, self._words = spec, placement, words
        self._peers, self._emit, self._conclude = peers, emit, conclude
        self._items_per_step = spec.command.items_per_step
        self._pid, self._started = os.getpid(), time.perf_counter()
        self._first: Tally | None = None
        self._timer: Timer | None = None
        self._trial = self._run()
        self._steps, self._next_stop = 0, 1
        self._needed_steps: int | None = None  # in all, once that is known
        self._other_updates: collections.Counter[int] = collections.Counter()  # since the last step
        if compat.VERSION < compat.MIN_VERSION:
            conclude(compat.require_supported_release)
        self._hooks = StepHooks(self._on_update)
        self._evaluations = CallWatch(torch.nn.Module, "eval", lambda: self._steps)
        self._saves = CallWatch(torch, "save", lambda: self._steps)
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            vars(module)["start_processes"] = self._refuse_processes

    @property
    def _steps_so_far(self) -> str:
        return f"{self._steps:,} optimizer step{'s' * (self._steps > 1)}"

    def _fail(self, error: BaseException) -> NoReturn:
        """End the trial. An exception that reached the script could be caught there."""

        def raise_error() -> NoReturn:
            raise error

        self._conclude(raise_error)

    def _refuse_processes(self, *arguments: Any, **options: Any) -> NoReturn:
        self._fail(BadInputError(_OWN_PROCESSES))

    def _on_update(self, tally: Tally) -> None:
        if os.getpid() != self._pid:
            self._refuse_processes()
        self._first = self._first or tally
        if tally is not self._first:
            self._note_other_update(tally)
            return
        self._steps += 1
        self._other_updates.clear()
        if self._timer and self._timer.recorder:
            self._timer.recorder.note()
        else:
            self._require_visible_step()
        if self._steps == self._next_stop:
            self._advance()

    def _note_other_update(self, tally: Tally) -> None:
        self._other_updates[id(tally)] += 1
        if self._other_updates[id(tally)] > _MAX_UPDATES_BETWEEN_STEPS:
            self._fail(
                BadInputError(
                    f"the script's first optimizer stopped after {self._steps_so_far}, and another "
                    "went on. Give it arguments with which one optimizer trains throughout"
                )
            )

    def _require_visible_step(self) -> None:
        if torch._C._current_graph_task_id() != -1:
            self._fail(UnsupportedError("the script steps its optimizers inside the backward pass"))
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._fail(
                UnsupportedError("the script puts its optimizer into a CUDA graph, which hides its steps")
            )

    def _advance(self) -> None:
        try:
            self._next_stop += next(self._trial)
        except StopIteration as finished:
            measurement = finished.value
            self._conclude(lambda: measurement)
        except Exception as error:
            self._fail(error)

    def why_unfinished(self) -> str | None:
        """Say how far a script that has ended came, or return None if it took no step."""
        if not self._steps:
            return None
        spec, steps = self._spec, self._steps_so_far
        if self._needed_steps:
            return (
                f"the script ended after {steps}, and the trial needs about {self._needed_steps:,}. "
                "Give it more steps or epochs, since trainmark stops it, or shorten the window with "
                "--seconds or --steps"
            )
        window = f"{spec.steps:,} steps" if spec.steps else f"{spec.window_seconds:g} s"
        return (
            f"the script ended after {steps}, before it had warmed up. It must train for over "
            f"{spec.warmup_seconds:g} s and then a window of {window}. Give it more steps or epochs, since "
            "trainmark stops it"
        )

    def _enter(self, phase: Phase) -> None:
        self._emit("phase", phase=phase)

    def _find_device(self, first: Tally) -> torch.device:
        """Return the device of the run's kind that the script uses, or should have used."""
        kind = self._spec.device
        used = (weight.device for weight in weights.weights_of(first.optimizer))
        if device := next((device for device in used if device.type == kind), None):
            return device
        if not devices.count(kind):
            raise BadInputError(f"the script has hidden every {kind} device from itself. Give --device cpu")
        has_streams = devices.has_streams(torch.device(kind))
        return devices.make(kind, getattr(torch, kind).current_device() if has_streams else 0)

    def _time_once(self, timer: Timer, device: torch.device, steps: int) -> Steps[_Timed]:
        tallies, lead_in = dict(self._hooks.tallies), math.ceil(_LEAD_IN_SHARE * steps)
        self._needed_steps = self._steps + lead_in + steps + _WATCHES
        before = {key: weights.summarise(tally.optimizer) for key, tally in tallies.items()}
        recorder = timer.prepare(steps)
        devices.forget_peak_memory(device)
        self._peers.gather(None)
        # The script's loader has read ahead meanwhile. A window that began now would get those batches free.
        yield lead_in
        counts = {key: (tally.updates, tally.skipped()) for key, tally in tallies.items()}
        graphs, evaluations, saves = compat.compiled_graphs(), self._evaluations.steps, self._saves.steps
        untimed_steps, start = self._steps, time.time()
        window = yield from timer.time_steps(steps, self._items_per_step, recorder)
        times, peaks = (start, time.time()), (devices.peak_memory_bytes(device), peak_resident_bytes())
        parts = {}
        for number, (key, tally) in enumerate(tallies.items(), 1):
            if updates := tally.updates - counts[key][0]:
                after, name = weights.summarise(tally.optimizer), type(tally.optimizer).__name__
                parts[key] = PartEvidence(
                    name=f"optimizer {number} ({name})" if len(tallies) > 1 else f"the optimizer {name}",
                    parameters=after.parameters,
                    timed_updates=updates,
                    skipped_updates=tally.skipped() - counts[key][1],
                    non_finite_losses=0,
                    first_loss=None,
                    last_loss=None,
                    weights_changed=after.checksum != before[key].checksum,
                    weights_finite=after.is_finite,
                    checksum=after.checksum,
                )
        return _Timed(
            dataclasses.replace(window, warmup_steps=untimed_steps),
            times,
            parts,
            (graphs, compat.compiled_graphs()),
            *peaks,
            evaluations=self._evaluations.steps - evaluations,
            saves=self._saves.steps - saves,
        )

    def _time(self, timer: Timer, device: torch.device, warm_up: WarmUp) -> Steps[_Timed]:
        """Time a window. Time another if it compiled, if an optimizer joined, or if it was far too short."""
        spec, step_seconds = self._spec, warm_up.step_seconds
        for _ in range(_MAX_WINDOWS):
            steps, optimizers = timer.count_steps(step_seconds), len(self._hooks.tallies)
            timed = yield from self._time_once(timer, device, steps)
            graphs_before, graphs_after = timed.compiled_graphs
            is_steady = graphs_before == graphs_after and optimizers == len(self._hooks.tallies)
            reports = self._peers.gather([is_steady, timed.window.seconds])
            seconds = max(seconds for _, seconds in reports)
            is_long_enough = spec.steps or seconds >= _MIN_WINDOW_SHARE * spec.window_seconds
            if is_long_enough and all(is_steady for is_steady, _ in reports):
                break
            step_seconds = seconds / steps
        return timed

    def _watch(self, device: torch.device, period: int) -> Steps[list[StepWatch]]:
        watches = []
        stop_compiling()
        for _ in range(_WATCHES):
            watches.append(watch := StepWatch(device))
            watch.start()
            yield period
            watch.stop()
        return sorted(watches, key=lambda watch: watch.flops)

    def _calibrate(self, device: torch.device, counts: FlopCounts) -> Calibration | None:
        """Return the matmul rate in the script's main precision, if its settings let a matmul run in it."""
        precision = max(counts.by_precision, key=counts.by_precision.__getitem__, default=None)
        if precision not in ("fp16", "bf16", counts.flags["matrix"]):
            return None
        with torch.no_grad():
            return matmul_rate(matmul_methods(device, str(precision)), self._spec)

    def _backend(self, device: torch.device) -> str | None:
        """Return the backend of the script's process group for this device."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        backends = dict(entry.rpartition(":")[::2] for entry in str(dist.get_backend_config()).split(","))
        return backends.get(device.type) or str(dist.get_backend())

    def _run(self) -> Steps[Measurement]:
        """Run the trial. This begins at the end of the script's first step."""
        assert self._first
        spec, placement, peers = self._spec, self._placement, self._peers
        build_seconds, device = time.perf_counter() - self._started, self._find_device(self._first)
        self._timer = timer = Timer(spec, device, peers, self._hooks)
        identity = devices.identify(device)
        member = RankInfo(
            placement.process, placement.host, identity.id, socket.gethostname(), identity.pci_address
        )
        self._enter(Phase.WARMING_UP)
        timer.idle_time()
        members = [RankInfo(**other) for other in peers.gather(dataclasses.asdict(member))]
        warm_up = yield from timer.warm_up()

        self._enter(Phase.TIMING)
        timed = yield from self._time(timer, device, warm_up)

        self._enter(Phase.CHECKING)
        # Where another optimizer steps less often, as a GAN's generator may, a watch must include its step.
        rarest = min(part.timed_updates for part in timed.parts.values())
        period = max(peers.gather(min(round(timed.window.steps / rarest), _MAX_PERIOD)))
        self._needed_steps = self._steps + _WATCHES * period
        gradients: dict[int, weights.GradientNotes] = collections.defaultdict(weights.GradientNotes)
        self._hooks.on_optimizer = lambda tally: gradients[id(tally.optimizer)].look(tally.optimizer)
        watches = yield from self._watch(device, period)
        watch = watches[len(watches) // 2]
        counts = watch.counts(period, self._items_per_step)
        timer.idle_time()
        peers.gather(None)
        calibration, backend = self._calibrate(device, counts), self._backend(device)
        evidence = ScriptEvidence(
            command=self._words,
            items_per_step=self._items_per_step,
            world_size=dist.get_world_size() if backend else 0,
            backward_passes=watch.backward_passes / period,
            idle_steps=sum(not watch.flops for watch in watches),
            evaluations=timed.evaluations,
            saves=timed.saves,
            has_sharded_weights=any(
                weights.is_sharded(tally.optimizer) for tally in self._hooks.tallies.values()
            ),
            sent_bytes={name: sent / period for name, sent in watch.sent_by_collective.items()},
        )
        measurement = Measurement(
            member=member,
            roster=WorldDigest.of(members),
            device_model=identity.model,
            threads=torch.get_num_threads(),
            cpus=allowed_cpus(),
            build_seconds=build_seconds,
            window=dataclasses.replace(timed.window, warmup_seconds=warm_up.seconds),
            arithmetic=[counts],
            parts=[
                dataclasses.replace(part, gradients=gradients[key].evidence() if key in gradients else None)
                for key, part in timed.parts.items()
            ],
            emulated=bool(spec.precision) and devices.support(device, spec.precision) == "emulated",
            applied={"backend": backend},
            details=dataclasses.asdict(evidence),
            kernels=devices.kernels(device.type),
            window_times=timed.times,
            matmul_flops_per_second=calibration.flops_per_second if calibration else None,
            calibration=calibration,
            peak_device_bytes=timed.peak_device_bytes,
            peak_host_bytes=timed.peak_host_bytes,
            compiled_graphs=timed.compiled_graphs,
            has_rdma=bool(rdma_devices()),
            imports=imports.describe(lists_packages=placement.process == 0),
        )
        peers.gather(None)  # nobody leaves while another still needs the script's process group
        return measurement
