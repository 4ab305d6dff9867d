"""What would go wrong on a platform, each with its fix."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from trainmark.errors import UserError
from trainmark.plan.options.frameworks import FRAMEWORKS, TORCH
from trainmark.system.cores import MORE_CORES
from trainmark.system.device import choose_device, title, why_unable
from trainmark.worker.facts import Platform

_NEEDED_BY = {
    "numpy": "every workload",
    "pillow": "every workload",
    "torchvision": "scaling and the classifiers by name",
    "gymnasium": "cart, minigrid and atari",
    "minigrid": "minigrid",
    "ale-py": "atari",
}
_SLOWING = ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")
_GB = 2**30


@dataclass(frozen=True)
class Problem:
    """A problem with a platform, and its fix."""

    severity: str  # "error": no run can start. "warning": some case would fail or be slow.
    problem: str
    fix: str
    affects_rates: bool = True  # otherwise it shows in a report as a failed or a marked case


def _software_problems(platform: Platform, device: str) -> Iterator[Problem]:
    software = platform.software
    pip = f"{shlex.quote(software.executable)} -m pip install"
    if software.error:
        packages = (
            "torch torchvision" if software.lead == TORCH else " ".join(FRAMEWORKS[software.lead].packages)
        )
        yield Problem(
            "error", f"{title(software)} cannot be used: {software.error}.", f"Run `{pip} {packages}`."
        )
        return
    for name, found in software.frameworks.items():
        if found.error and software.packages.get(name):
            yield Problem("warning", f"{why_unable(platform, name, None)}.", "Install it again.", False)
    for package, users in _NEEDED_BY.items():
        if not software.packages.get(package) and (software.lead == TORCH or users == "every workload"):
            yield Problem(
                "warning", f"{package} is missing, which {users} need.", f"Run `{pip} {package}`.", False
            )
    if "simplejpeg" in software.packages and not software.packages["simplejpeg"]:
        yield Problem(
            "warning",
            "simplejpeg is missing, so JPEGs are decoded more slowly.",
            f"Run `{pip} simplejpeg`.",
            False,
        )
    if software.packages.get("torchvision") and not software.classifiers:
        yield Problem(
            "warning",
            "torchvision is installed but does not import, as when it was built for another PyTorch.",
            f"Install the two together: `{pip} --force-reinstall torch torchvision`.",
            False,
        )
    try:
        backend = software.backends[choose_device(device, platform)]
    except UserError as error:
        problem, _, fix = str(error).rpartition(". ")
        yield Problem("error", f"{problem}.", fix)
        return
    if backend.kernels.startswith("bare"):
        yield Problem(
            "warning",
            f"Convolutions would run on {backend.kernels}, far slower than on cuDNN or MIOpen.",
            "Install a PyTorch build that has one of them.",
        )
    hidden = any(name.endswith("_VISIBLE_DEVICES") for name in platform.host.environment)
    if backend.kernels != "CPU" and not hidden and len(backend.devices) < len(platform.host.cards):
        yield Problem(
            "warning",
            f"The driver lists {len(platform.host.cards)} GPUs, "
            f"and {title(software)} finds {len(backend.devices)}.",
            "Look for a failed GPU with nvidia-smi or amd-smi.",
        )
    if len({device.model for device in backend.devices}) > 1:
        yield Problem(
            "warning",
            "The devices are of different models, so a rate would be a mean over different devices.",
            "Choose devices of one model with CUDA_VISIBLE_DEVICES.",
        )
    if len(backend.devices) > platform.host.usable_cores:
        yield Problem(
            "warning",
            f"This job has more devices ({len(backend.devices)}) than usable cores "
            f"({platform.host.usable_cores}), so the devices may wait for the CPU.",
            MORE_CORES,
            False,
        )
    if backend.precisions.get("fp16") == "emulated":
        yield Problem(
            "warning",
            "This processor emulates fp16, so wlmfp16 and convnet_fp16 will be slow.",
            "The report marks those cases. Do not read them as half-precision speed.",
            False,
        )


def _host_problems(platform: Platform) -> Iterator[Problem]:
    host = platform.host
    if host.shared_memory_bytes is not None and host.shared_memory_bytes < _GB:
        yield Problem(
            "warning",
            f"/dev/shm holds only {host.shared_memory_bytes // 2**20} MB, which breaks NCCL and loaders.",
            "Enlarge it; in Docker or Podman pass --shm-size=8g.",
        )
    if host.memory_bytes < 4 * _GB:
        yield Problem(
            "warning",
            f"This job has {host.memory_bytes / _GB:.1f} GB of memory, and the suite can need 4.",
            "Ask for more memory, or use --size tiny.",
        )
    if host.interfaces and not any(
        (interface.address or "").startswith("127.") for interface in host.interfaces
    ):
        yield Problem(
            "warning",
            "The loopback interface is down, so ranks cannot connect to each other.",
            "Run `ip link set lo up`.",
        )
    threads = host.environment.get("OMP_NUM_THREADS", "")
    if threads.isdigit() and int(threads) < host.usable_cores:
        yield Problem(
            "warning",
            f"OMP_NUM_THREADS={threads} limits each rank to fewer than the {host.usable_cores} usable cores.",
            "Unset it, unless that is what you mean to measure.",
        )
    for name in _SLOWING:
        if host.environment.get(name, "0") not in ("", "0"):
            yield Problem("warning", f"{name} is set, which slows training.", "Unset it.")
    for name in ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"):
        if host.environment.get(name, "strict").lower() != "strict":
            yield Problem(
                "warning", f"{name} overrides the precision, which can make cases invalid.", "Unset it."
            )
    for card in host.cards:
        if card.ecc_errors:
            yield Problem(
                "warning",
                f"{card.model} {card.id} has {card.ecc_errors} uncorrected ECC errors.",
                "Have it reset or replaced before trusting its results.",
            )


def find_problems(platform: Platform, device: str = "auto") -> list[Problem]:
    """Return the software and host problems that would stop a run, or affect its results."""
    return [*_software_problems(platform, device), *_host_problems(platform)]
