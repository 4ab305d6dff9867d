"""The output of `doctor`: a platform and what would go wrong on it."""

from trainmark.plan.options.frameworks import LIMITS, TORCH
from trainmark.present.document import Document, Items, Table, section
from trainmark.present.formats import View
from trainmark.system.device import why_unable
from trainmark.system.doctor import Examination, Examined
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import FP8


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
    for gpu in host.cards:
        rows.append(
            ["accelerator", f"{gpu.model}, {_gigabytes(gpu.memory_bytes)}, driver {gpu.driver}, {gpu.id}"]
        )
    if not host.cards:
        rows.append(["accelerator", "none reported by a driver"])
    for interface in host.interfaces:
        speed = f", {interface.bits_per_second / 1e9:g} Gbit/s" if interface.bits_per_second else ""
        rows.append(
            [
                "network interface",
                f"{interface.name}, {interface.address or ('up' if interface.up else 'down')}{speed}",
            ]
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
        if (fp8 := backend.precisions.get(FP8, "native")) not in ("native", "emulated"):
            rows.append([f"fp8 on {kind}", fp8])
    for name in software.frameworks:
        devices = ", ".join(
            kind for kind, backend in software.frameworks[name].backends.items() if backend.devices
        )
        works = f"works on {devices}" + (
            "" if name == TORCH else f"; it cannot run {', '.join(LIMITS.values())}"
        )
        rows.append([f"framework {name}", why_unable(platform, name, None) or works])
    return rows + [[name, value] for name, value in platform.host.environment.items()]


def _place(place: Examined) -> list[object]:
    cells: list[object] = [place.stack, place.host, "works" if place.works else "fails"]
    if place.platform is None:
        return [*cells, *["-"] * 5]
    software = place.platform.software
    devices = ", ".join(f"{len(backend.devices)} {kind}" for kind, backend in software.backends.items())
    return [
        *cells,
        software.python,
        software.packages.get("torch") or "-",
        ", ".join(name for name, framework in software.frameworks.items() if not framework.error) or "-",
        place.platform.host.usable_cores,
        devices,
    ]


def _tables(examination: Examination) -> dict[str, Table]:
    platform = examination.platform
    if len(examination.places) == 1 and platform:
        return {"Machine": Table(["", ""], _machine(platform)), "Stack": Table(["", ""], _stack(platform))}
    header = ["stack", "host", "state", "Python", "PyTorch", "frameworks", ">cores", "devices"]
    return {"Stacks on hosts": Table(header, [_place(place) for place in examination.places])}


def _document(examination: Examination) -> Document:
    problems = [f"{problem.severity}: {problem.problem} {problem.fix}" for problem in examination.problems]
    return [
        *(block for title, table in _tables(examination).items() for block in section(title, table)),
        *section("What would go wrong", Items(problems or ["Nothing found."])),
    ]


def _sheet(examination: Examination) -> Table:
    rows: list[list[object]] = []
    for place in examination.places:
        facts = [*_machine(place.platform), *_stack(place.platform)] if place.platform else []
        facts += [[problem.severity, f"{problem.problem} {problem.fix}"] for problem in place.problems]
        rows += [[place.stack, place.host, *fact] for fact in facts]
    return Table(["stack", "host", "what", "value"], rows)


EXAMINATION = View(_document, _sheet)
