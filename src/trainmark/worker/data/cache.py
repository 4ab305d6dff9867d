"""Prepared data. A folder appears whole or not at all, so several runs can share one cache."""

from __future__ import annotations

import hashlib
import shutil
import uuid
from pathlib import Path
from typing import Callable


def file_digest(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}.partial")


def is_draft(name: str) -> bool:
    return name.startswith(".") and name.endswith(".partial")


def ensure(folder: Path, fill: Callable[[Path], None]) -> Path:
    """The folder, after `fill` has written its contents if it was not there."""
    if folder.is_dir():
        return folder
    draft = draft_of(folder)
    draft.mkdir(parents=True)
    try:
        fill(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another run got there first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
