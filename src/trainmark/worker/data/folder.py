"""A folder that has a folder of images for each class."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ..protocol import BadInputError, Source
from . import cache
from .pictures import DECODING_ERRORS, is_grey, open_picture

_SAMPLES = 200
_SPLITS = {"train", "val", "valid", "validation", "test"}
_ENDINGS = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
}


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        visible = [entry for entry in found if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(visible, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    """The name settles the usual endings without opening a million files; content settles the rest."""
    if os.path.splitext(entry.name)[1].lower() in _ENDINGS:
        return True
    try:
        with open_picture(entry.path):
            return True
    except DECODING_ERRORS:
        return False


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})
        elif (entry.is_file() or entry.is_symlink()) and _is_image(entry):
            yield entry.path


def _sample(root: Path, paths: list[str]) -> tuple[int, int | None]:
    """The channels and the common side, judged from images spread over the set."""
    sizes, colour, failure = set(), False, ""
    for path in paths[:: max(1, len(paths) // _SAMPLES)]:
        try:
            with open_picture(path) as picture:
                picture.load()
                sizes.add(picture.size)
                colour = colour or not is_grey(picture)
        except DECODING_ERRORS as error:
            failure = f"{path}: {error}"
    if not sizes:
        raise BadInputError(f"--data {root}: none of the images tried can be read ({failure}).")
    return 3 if colour else 1, min(sizes.pop()) if len(sizes) == 1 else None


def prepare(root: Path, cache_folder: Path) -> Source | None:
    if not root.is_dir():
        return None
    entries = _entries(root)
    above = frozenset({os.path.realpath(root)})
    classes = [found for entry in entries if entry.is_dir() and (found := list(_walk(entry.path, above)))]
    if not classes:
        if any(entry.is_file() and _is_image(entry) for entry in entries):
            raise BadInputError(f"--data {root} holds images but no classes. Put them in a folder per class.")
        return None
    folders = {entry.name.lower(): entry.path for entry in entries if entry.is_dir()}
    if "train" in folders and folders.keys() <= _SPLITS:
        raise BadInputError(f"--data {root} holds splits, not classes. Give {folders['train']}.")
    paths = [path for members in classes for path in members]
    prefix = len(os.fsencode(os.path.join(root, "")))
    names = [os.fsencode(path)[prefix:] for path in paths]
    digest = hashlib.sha256(b"\0".join(names)).hexdigest()

    def fill(draft: Path) -> None:
        np.save(draft / "names.npy", np.array(names, dtype=bytes))
        np.save(draft / "labels.npy", np.repeat(np.arange(len(classes)), [len(one) for one in classes]))

    channels, side = _sample(root, paths)
    prepared = cache.ensure(cache_folder / f"folder-{digest[:24]}", fill)
    return Source(
        "images", "folder", str(root), str(prepared), digest, len(paths), len(classes), channels, side
    )


class FolderReader:
    def __init__(self, source: Source) -> None:
        self._root = source.path
        self._names = np.load(Path(source.prepared, "names.npy"), mmap_mode="r")
        self._labels = np.load(Path(source.prepared, "labels.npy"), mmap_mode="r")

    def name(self, index: int) -> str:
        return os.path.join(self._root, os.fsdecode(self._names[index]))

    def read(self, index: int) -> tuple[Image.Image, int]:
        with open_picture(self.name(index)) as picture:
            picture.load()
        return picture, int(self._labels[index])
