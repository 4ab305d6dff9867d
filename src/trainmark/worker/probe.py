"""Finds out what this host and this stack have."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import sys

from . import failures
from .facts import Platform, Software
from .host.machine import read_host

_PACKAGES = {
    "torch": "torch",
    "torchvision": "torchvision",
    "numpy": "numpy",
    "pillow": "PIL",
    "simplejpeg": "simplejpeg",
    "lmdb": "lmdb",
    "h5py": "h5py",
    "gymnasium": "gymnasium",
    "minigrid": "minigrid",
    "ale-py": "ale_py",
}


def _version(package: str, module: str) -> str | None:
    if version := getattr(sys.modules.get(module), "__version__", None):
        return str(version)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown" if importlib.util.find_spec(module) else None


def probe() -> Platform:
    host = read_host()  # before OpenMP is loaded, which may narrow this thread's affinity
    libraries, backends, classifiers, error = {}, {}, [], None
    try:
        from .frameworks.pytorch import survey

        libraries, backends, classifiers = survey.libraries(), survey.backends(), survey.classifiers()
    except Exception as cause:
        error = failures.classify(cause)[1]
    packages = {package: _version(package, module) for package, module in _PACKAGES.items()}
    software = Software(
        platform.python_version(), sys.executable, packages, libraries, backends, classifiers, error
    )
    return Platform(host, software)
