"""Chooses the device. It never falls back to the CPU where an accelerator was meant."""

from trainmark.errors import UserError
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import ACCELERATORS


def _why_unusable(platform: Platform, kinds: tuple[str, ...]) -> str:
    software = platform.software
    for kind in kinds:
        if (backend := software.backends.get(kind)) and backend.error:
            return backend.error.rstrip(".")
    version = software.packages.get("torch")
    if "cuda" in kinds and not {"CUDA", "ROCm"} & software.libraries.keys():
        return f"PyTorch {version} is built without CUDA or ROCm"
    return f"PyTorch {version} finds no such device"


def choose_device(asked: str, platform: Platform) -> str:
    software = platform.software
    if software.error:
        raise UserError(f"PyTorch cannot be used in {software.executable}: {software.error}.")
    working = [kind for kind, backend in software.backends.items() if backend.devices]
    if asked != "auto":
        if asked not in working:
            raise UserError(
                f"--device {asked} is not available: {_why_unusable(platform, (asked,))}. "
                f"Available: {', '.join(working) or 'none'}. `trainmark doctor` shows more."
            )
        return asked
    if found := next((kind for kind in ACCELERATORS if kind in working), None):
        return found
    seen_broken = [
        f"PyTorch lists {kind}"
        for kind, backend in software.backends.items()
        if kind != "cpu" and (backend.error or "").startswith(f"{kind}:")
    ]
    if signs := platform.host.accelerator_signs + seen_broken:
        raise UserError(
            f"An accelerator is expected here ({signs[0]}), but {_why_unusable(platform, ACCELERATORS)}. "
            "Mend the driver or the PyTorch build, or pass --device cpu to measure the CPU."
        )
    return choose_device("cpu", platform)


def device_model(platform: Platform, device: str) -> str:
    return " + ".join(sorted({one.model for one in platform.software.backends[device].devices}))


def default_size(device: str) -> str:
    # Apple's GPUs share a laptop's memory, which `full` would exhaust.
    return "small" if device in ("cpu", "mps") else "full"
