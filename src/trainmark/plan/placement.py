"""Gives each process of a trial its host, device and cores."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Seat


@dataclass(frozen=True)
class Node:
    name: str
    slots: int  # the processes that it can take: one a device, or on a CPU one a core
    cpus: tuple[int, ...]
    cores: int
    most_threads: int | None = None


def make_node(name: str, platform: Platform, device: str) -> Node:
    host = platform.host
    slots = host.usable_cores if device == "cpu" else len(platform.software.backends[device].devices)
    limit = host.environment.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return Node(name, slots, tuple(host.cpus), host.usable_cores, int(limit) if limit.isdigit() else None)


def why_not(processes: int, nodes: Sequence[Node], device: str) -> str | None:
    slots = sum(node.slots for node in nodes)
    if processes <= slots:
        return None
    return f"it needs {processes} {'cores' if device == 'cpu' else 'devices'}, and this job has {slots}"


def place(processes: int, widest: int, nodes: Sequence[Node], device: str) -> list[Seat]:
    """Cores are shared out as for `widest` processes, so cases compared along ranks get equal threads."""
    seats: list[Seat] = []
    for node in nodes:
        count = min(node.slots, processes - len(seats))
        shares = max(count, min(node.slots, widest))
        width = max(1, len(node.cpus) // shares)
        threads = max(1, min(node.cores // shares, node.most_threads or node.cores))
        for local in range(count):
            first = local * width % len(node.cpus)
            cpus = list(node.cpus[first : first + width])
            seats.append(Seat(len(seats), node.name, 0 if device == "cpu" else local, cpus, threads))
    return seats
