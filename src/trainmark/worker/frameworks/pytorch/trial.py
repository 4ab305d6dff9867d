"""One process's part in a trial: build, watch a step, warm up, time a window, gather the evidence."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import numbers
import socket
import time
from typing import Any, Callable

import torch

from ...accuracy import Exam
from ...data.images import Images
from ...graphs import kept
from ...host.machine import allowed_cpus
from ...loop import Loop, RestingFeed
from ...peers import Alone
from ...protocol import Arithmetic, BadInputError, Measurement, Member, Rendezvous, Seat, Spec, as_json
from ...strategies import horovod_ranks
from ...strategies.horovod_ranks import HorovodPeers
from ...window import reading_facts, take_window
from ...workload import Workload
from . import devices
from .building import build, evaluating, seed_everything
from .exchange import describe_exchange
from .feed import StreamedFeed, map_tensors, open_feed
from .peers import Group
from .tracer import named_weights, tensors_in
from .trainer import TorchTrainer
from .watch import Watch


def assemble(
    spec: Spec, seat: Seat, device: torch.device
) -> tuple[Workload, TorchTrainer, RestingFeed | StreamedFeed]:
    workload = build(spec, seat, device)
    trainer = TorchTrainer(workload, spec)
    seed_everything(workload.seed)
    feed = open_feed(workload, spec.resident)
    if spec.data and not workload.opened_data:
        raise BadInputError(f"the workload was given --data, but never called open_{spec.data.kind}()")
    return workload, trainer, feed


def watch_step(workload: Workload, trainer: TorchTrainer, batch: Any) -> Arithmetic:
    with trainer.stepping(), Watch(workload.device) as watch:
        items = workload.step(batch, trainer)
    trainer.synchronize()
    if not isinstance(items, numbers.Integral) or isinstance(items, bool) or items <= 0:
        raise BadInputError(f"step() must return the number of items as a positive int, not {items!r:.40}")
    for learner in trainer.learners.values():
        learner.release_loss_buffers()
    own = {str(workload.device): devices.identify(workload.device).id}
    by_device = {own.get(name, name): flops for name, flops in watch.by_device.items()}
    return Arithmetic(
        dict(watch.by_precision), by_device, devices.fp32_modes(workload.device), watch.sent_bytes
    )


def _exam(workload: Workload, trainer: TorchTrainer, images: Images | None) -> Exam:
    def predict(batch: Any) -> Any:
        with contextlib.ExitStack() as modes, torch.no_grad(), trainer.stepping():
            for part in trainer.learners:
                modes.enter_context(evaluating(part.module))
            placed = map_tensors(lambda tensor: tensor.to(workload.device), batch)
            return workload.predict(workload.prepare(placed)).float().cpu().numpy()

    return Exam(images, predict, lambda updates: next(iter(trainer.learners.values())).recent_loss(updates))


def _keep(spec: Spec, seat: Seat, trainer: TorchTrainer, batch: Any) -> None:
    """Every rank takes part, since a sharded weight must be gathered."""
    weights = {}
    for part, learner in trainer.learners.items():
        prefix = f"{learner.name}." if len(trainer.learners) > 1 else ""
        for name, weight in named_weights(part.module).items():
            weights[prefix + name] = learner.strategy.whole(weight).detach().float().cpu().numpy()
    if seat.process == 0:
        kept.keep(spec, weights, [one.cpu().numpy() for one in tensors_in(batch)] if spec.network else [])


def run_trial(
    spec: Spec, seat: Seat, rendezvous: Rendezvous | None, listener: int | None, emit: Callable[..., None]
) -> Any:
    """This process's `Measurement`, or those of all as JSON if the spec says to share them."""
    device = devices.make(spec.device, seat.device_index)
    applied = devices.configure(device, spec.precision, seat.threads, spec.tuning)
    torch.backends.cudnn.enabled = spec.cudnn
    identity = devices.identify(device)
    me = Member(seat.process, seat.host, identity.id, socket.gethostname())

    emit("phase", phase="meeting")
    peers: Group | HorovodPeers | Alone = Alone()
    if spec.uses_horovod and (spec.ranks == 1 or not rendezvous):
        peers = HorovodPeers()
    elif rendezvous:
        peers = Group(spec, seat, device, rendezvous, listener)
    members = [Member(**member) for member in peers.gather(dataclasses.asdict(me))]
    if spec.uses_horovod and isinstance(peers, Group):
        horovod_ranks.join(spec, peers, seat.process, members)

    emit("phase", phase="building")
    start = time.perf_counter()
    workload, trainer, feed = assemble(spec, seat, device)
    build_seconds = time.perf_counter() - start

    emit("phase", phase="verifying")
    arithmetic = [watch_step(workload, trainer, next(feed.batches))]

    emit("phase", phase="warming up")
    gc.freeze()  # collections during the window need not walk the model
    streamed = feed if isinstance(feed, StreamedFeed) else None
    is_stock = streamed is not None and spec.loader == "stock"
    loop = Loop(
        workload.step, trainer, feed, peers, workload.period, workload.is_rollout, has_batch_workers=is_stock
    )
    images = streamed.source if streamed and isinstance(streamed.source, Images) else None
    timed = take_window(loop, spec, _exam(workload, trainer, images), emit)
    window = timed.window

    emit("phase", phase="checking")
    parts = [learner.evidence(spec.steps is not None) for learner in trainer.learners.values()]
    if spec.keeps:
        _keep(spec, seat, trainer, next(feed.batches))
    arithmetic.append(watch_step(workload, trainer, next(feed.batches)))
    solo_step_seconds = exchange = None
    if spec.ranks > 1 and parts and not spec.iterations:
        more = [watch_step(workload, trainer, next(feed.batches)) for _ in range(workload.period - 1)]
        seen_bytes = sum(step.sent_bytes for step in (arithmetic[-1], *more)) / workload.period
        exchange = describe_exchange(spec, trainer, seen_bytes, window, parts, timed.counted_bytes)
        # In step, every rank goes at the slowest one's pace. Only apart does it show whose that is.
        if trainer.stop_exchanging() and not any(
            peers.gather(watch_step(workload, trainer, next(feed.batches)).sent_bytes)
        ):
            loop.pace(1)
            peers.gather(None)
            solo_step_seconds = loop.pace(max(2, window.steps // 4))
    elif device.type == "cuda":
        loop.pace(window.steps // 20)  # the agent is asking the driver whether it is throttled
    peers.gather(None)  # nobody leaves while another still needs the group
    measurement = Measurement(
        member=me,
        members=members,
        device_model=identity.model,
        threads=torch.get_num_threads(),
        cpus=allowed_cpus(),
        build_seconds=build_seconds,
        window=window,
        arithmetic=arithmetic,
        parts=parts,
        emulated=bool(parts) and devices.support(device, spec.precision) == "emulated",
        applied={**applied, **trainer.applied, "backend": "horovod" if spec.uses_horovod else peers.backend},
        details=as_json(workload.details),
        solo_step_seconds=solo_step_seconds,
        exchange=exchange,
        pipeline=timed.pipeline,
        kernels=devices.kernels(device.type),
        training=timed.training,
        **reading_facts(images),
    )
    result = peers.gather(dataclasses.asdict(measurement)) if spec.shares_evidence else measurement
    if spec.uses_horovod:
        horovod_ranks.horovod().shutdown()  # MPI takes a rank that leaves without this for a crash
    return result
