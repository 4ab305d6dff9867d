"""Turns an exception into a status and a one-line cause."""

from __future__ import annotations

import errno
import shlex
import sys

from .protocol import BadInputError, UnsupportedError

_PACKAGES = {
    "PIL": "pillow",
    "ale_py": "ale-py",
    "pygame": "pygame-ce",
    "cv2": "opencv-python",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
    "skimage": "scikit-image",
}
_NAMED_ALIKE = (
    "torch",
    "torchvision",
    "numpy",
    "gymnasium",
    "minigrid",
    "lmdb",
    "h5py",
    "jax",
    "jaxlib",
    "optax",
    "tensorflow",
)
_OUT_OF_MEMORY = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "HIP out of memory",
    "XPU out of memory",
    "MPS backend out of memory",
    "can't allocate memory",
    "not enough memory",
    "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",
    "RESOURCE_EXHAUSTED: Out of memory",
)
_SHARED_MEMORY = (
    "unable to allocate shared memory",
    "creating shared memory segment",
    "out of shared memory",
)


def install_command(*packages: str) -> str:
    return f"{shlex.quote(sys.executable)} -m pip install {' '.join(packages)}"


def classify(error: BaseException) -> tuple[str, str]:
    """The status and the reason. `bad input` is a status only for the driver's own questions."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = (lines[0] if lines else "")[:300]
    named = f"{type(error).__name__}: {text}" if text else type(error).__name__
    if isinstance(error, UnsupportedError):
        return "unsupported", text
    if isinstance(error, BadInputError):
        return "bad input", " ".join(lines)
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        if error.name not in (*_PACKAGES, *_NAMED_ALIKE):  # a package's name need not be its module's
            return (
                "failed",
                f"the module {error.name} is missing; install its package with `{install_command('...')}`",
            )
        package = _PACKAGES.get(error.name, error.name)
        return "failed", f"the package {package} is missing; install it with `{install_command(package)}`"
    if any(sign in str(error) for sign in _SHARED_MEMORY):
        return "failed", f"/dev/shm is too small; enlarge it, in Docker with --shm-size ({named})"
    if (
        isinstance(error, MemoryError)
        or type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError")
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY))
    ):
        return "oom", f"out of memory; try a smaller --batch or --size ({named})"
    return "failed", named
