"""A platform and what would go wrong on it."""

from dataclasses import dataclass

from trainmark.present.document import Document, Items, Table, section
from trainmark.present.formats import View
from trainmark.system.problems import Problem
from trainmark.worker.facts import Platform


@dataclass(frozen=True)
class Examination:
    format: int
    platform: Platform
    problems: list[Problem]


def _gigabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**30:.1f} GB"


def _machine(platform: Platform) -> list[list[object]]:
    host = platform.host
    rows: list[list[object]] = [
        ["host", host.name],
        ["system", host.system],
        ["CPU", f"{host.cpu_model} ({host.architecture})"],
        ["usable cores", f"{host.usable_cores} of {host.cores}"],
        ["memory", _gigabytes(host.memory_bytes)],
        ["/dev/shm", _gigabytes(host.shared_memory_bytes)],
    ]
    for card in host.cards:
        rows.append(
            ["accelerator", f"{card.model}, {_gigabytes(card.memory_bytes)}, driver {card.driver}, {card.id}"]
        )
    if not host.cards:
        rows.append(["accelerator", "none reported by a driver"])
    for one in host.interfaces:
        speed = f", {one.bits_per_second / 1e9:g} Gbit/s" if one.bits_per_second else ""
        rows.append(
            ["network interface", f"{one.name}, {one.address or ('up' if one.up else 'down')}{speed}"]
        )
    return rows + [["RDMA", name] for name in host.rdma_devices]


def _stack(platform: Platform) -> list[list[object]]:
    software = platform.software
    rows: list[list[object]] = [["Python", f"{software.python}, {software.executable}"]]
    rows += [
        [name, version or "missing"] for name, version in {**software.packages, **software.libraries}.items()
    ]
    for kind, backend in software.backends.items():
        models = ", ".join(sorted({device.model for device in backend.devices}))
        usable = [
            name + (" (emulated)" if support == "emulated" else "")
            for name, support in backend.precisions.items()
            if support in ("native", "emulated")
        ]
        works = f"{len(backend.devices)} x {models}; kernels: {backend.kernels}; {', '.join(usable)}"
        rows.append([f"device {kind}", backend.error or works])
    return rows + [[name, value] for name, value in platform.host.environment.items()]


def _document(examination: Examination) -> Document:
    problems = [f"{one.severity}: {one.problem} Fix: {one.fix}" for one in examination.problems]
    return [
        *section("Machine", Table(["", ""], _machine(examination.platform))),
        *section("Stack", Table(["", ""], _stack(examination.platform))),
        *section("What would go wrong", Items(problems or ["Nothing found."])),
    ]


def _sheet(examination: Examination) -> Table:
    problems = [[one.severity, f"{one.problem} {one.fix}"] for one in examination.problems]
    return Table(
        ["what", "value"], [*_machine(examination.platform), *_stack(examination.platform), *problems]
    )


EXAMINATION = View(_document, _sheet)
