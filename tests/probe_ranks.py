"""Builds the probes on three ranks of Gloo, sound and with planted faults, and prints what happened.

It runs in the oldest stack too, and forks its ranks so that they may outnumber the cores.
"""

import contextlib
import json
import os
from unittest import mock

import torch
import torch.distributed as dist
from forked_ranks import fork_ranks

from trainmark.worker.frameworks.pytorch.process_group import TorchPeers
from trainmark.worker.protocol import RankPlacement, Rendezvous, Spec
from trainmark.worker.workloads import probes
from trainmark.worker.workloads.probes import collective

RANKS, CPU = 3, torch.device("cpu")
COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Broadcast", "SendRecv")


def built(kind, batch=4, **changes):
    fields = {"ranks": RANKS, "window_seconds": 0.001, **changes}
    probe = kind(
        Spec("probe", "", "tiny", batch, "fp32", "cpu", **fields), RankPlacement(dist.get_rank()), CPU
    )
    probe.build()
    return probe


def on_random_numbers(kind):
    """Return the probe's input and output, from which the test computes the collective by hand."""
    probe = built(kind)
    generator = torch.Generator().manual_seed(dist.get_rank())
    given = probe.source.copy_(torch.randint(1000, probe.source.shape, generator=generator)).tolist()
    items = probe.step(None, None)
    return {"given": given, "got": probe.output.tolist(), "items": items, **probe.details}


def with_fault(kind, fault):
    """Return the error of a probe whose collective goes wrong in this way."""

    class Faulty(kind):
        def exchange(self, output, source):
            if fault == "other rank":  # what was meant for the next rank arrives here
                super().exchange(output, source)
                everyone = [torch.empty_like(output) for _ in range(RANKS)]
                dist.all_gather(everyone, output)
                output.copy_(everyone[(self.rank + 1) % RANKS])
            elif fault != "nothing":
                super().exchange(output, source)
            if fault == "parts":
                output.copy_(output.roll(len(output) // RANKS))
            if fault == "one number":
                output[-1] += 1

    try:
        built(Faulty)
    except ArithmeticError as error:
        return str(error)
    return None


def sweep(slow_from_bytes=None, memory_bytes=None, **changes):
    def seconds(probe, operation, budget, min_calls=1):
        return 1.0 if 4 * len(probe.source) >= (slow_from_bytes or 2**40) else 0.001

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(probes.Probe, "typical_seconds", seconds))
        patches.enter_context(mock.patch.object(os, "cpu_count", return_value=8))
        if memory_bytes and dist.get_rank() == 1:
            patches.enter_context(mock.patch.object(collective, "memory_bytes", return_value=memory_bytes))
        probe = built(probes.SendRecv, 768, sweep=True, **changes)
    return {"items": probe.step(None, None), **probe.details}


def search():
    """Each copy alone would choose another shape, and the fourth is the best over all."""
    rates = [100.0] * 7
    rates[dist.get_rank()], rates[3] = 130.0, 120.0
    products = []

    def seconds(probe, product, calls):
        products.extend([product] * (product not in products))
        return product.flops / rates[products.index(product)]

    with mock.patch.object(probes.Probe, "time_calls", seconds):
        probe = built(probes.Matmul, 128, ranks=1, copies=RANKS, sweep=True)
    return {"flops": probe.step(None, None), "result": list(probe.product().shape), **probe.details}


def be_rank(rank, listener):
    torch.set_num_threads(1)
    spec = Spec("", "", "tiny", 4, "fp32", "cpu", RANKS, timeout_seconds=60)
    rendezvous = Rendezvous(*listener.getsockname())
    peers = TorchPeers(spec, RankPlacement(rank), CPU, rendezvous, None if rank else listener.detach())
    found = {}
    for name in COLLECTIVES:
        found[name] = on_random_numbers(getattr(probes, name))
        for fault in ("nothing", "other rank", "parts", "one number"):
            found[f"{name} {fault}"] = with_fault(getattr(probes, name), fault)
    found.update(whole=sweep(), slow=sweep(2**17), paused=sweep(8), small=sweep(memory_bytes=2**22))
    found.update(shaped=sweep(link_bits_per_second=8e6), search=search())
    everyone = peers.gather(found)
    if rank == 0:
        print(json.dumps({name: [each[name] for each in everyone] for name in found}), flush=True)
    peers.leave()


if __name__ == "__main__":
    fork_ranks(be_rank, RANKS)
