"""One process's part in a trial: build, watch a step, warm up, time a window, gather the evidence."""

from __future__ import annotations

import dataclasses
import gc
import numbers
import random
import socket
import time
from typing import Any, Callable

import numpy as np
import torch

from ... import definitions, shaping
from ...data.images import Images
from ...host.machine import allowed_cpus
from ...loop import Loop
from ...protocol import Arithmetic, BadInputError, Measurement, Member, Rendezvous, Seat, Spec, as_json
from ...strategies import horovod_ranks
from ...strategies.horovod_ranks import HorovodPeers
from ...workload import Workload
from . import devices
from .exchange import describe_exchange
from .feed import ResidentFeed, StreamedFeed, open_feed
from .peers import Alone, Group
from .trainer import TorchTrainer
from .watch import Watch


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def assemble(
    spec: Spec, seat: Seat, device: torch.device
) -> tuple[Workload, TorchTrainer, ResidentFeed | StreamedFeed]:
    workload = definitions.load(spec.definition, spec.definition_digest)(spec, seat, device)
    _seed(spec.seed)
    workload.build()
    trainer = TorchTrainer(workload, spec)
    _seed(workload.seed)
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


def run_trial(
    spec: Spec, seat: Seat, rendezvous: Rendezvous | None, listener: int | None, emit: Callable[..., None]
) -> Any:
    """This process's `Measurement`, or those of all as JSON if the spec says to share them."""
    device = devices.make(spec.device, seat.device_index)
    applied = devices.configure(device, spec.precision, seat.threads, spec.tuning)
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
    counted_bytes = pipeline = None
    if spec.iterations:
        emit("phase", phase="timing")
        window = loop.iterate(spec, spec.iterations)
    else:
        warm_up = loop.warm_up(spec)
        emit("phase", phase="timing")
        before, counts = shaping.count_sent_bytes(), streamed.counts() if streamed else {}
        window = loop.measure(loop.count_steps(spec, warm_up), warm_up)
        pipeline = streamed.describe(counts) if streamed else None
        if spec.link_bits_per_second:
            peers.gather(None)  # what this rank sent last has then left its queue
            counted_bytes = shaping.count_sent_bytes() - before

    emit("phase", phase="checking")
    parts = [learner.evidence(spec.steps is not None) for learner in trainer.learners.values()]
    arithmetic.append(watch_step(workload, trainer, next(feed.batches)))
    solo_step_seconds = exchange = None
    if spec.ranks > 1 and parts and not spec.iterations:
        more = [watch_step(workload, trainer, next(feed.batches)) for _ in range(workload.period - 1)]
        seen_bytes = sum(step.sent_bytes for step in (arithmetic[-1], *more)) / workload.period
        exchange = describe_exchange(spec, trainer, seen_bytes, window, parts, counted_bytes)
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
    images = streamed.source if streamed and isinstance(streamed.source, Images) else None
    counts = images.counts() if images else {}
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
        pipeline=pipeline,
        images_read=int(counts.get("read", 0)),
        images_skipped=int(counts.get("skipped", 0)),
        unreadable=sorted(set(images.unreadable))[:20] if images else [],
    )
    result = peers.gather(dataclasses.asdict(measurement)) if spec.shares_evidence else measurement
    if spec.uses_horovod:
        horovod_ranks.horovod().shutdown()  # MPI takes a rank that leaves without this for a crash
    return result
