"""The table of data formats."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Callable, Protocol

from PIL import Image

from ..protocol import BadInputError, Source
from . import folder, idx, pairs, text


class Reader(Protocol):
    """Random access to a prepared set of images, from any thread."""

    def read(self, index: int) -> tuple[Image.Image, int]: ...

    def name(self, index: int) -> str: ...


# Each looks at the content, and returns None if the data is not in its format.
_PREPARERS: tuple[Callable[[Path, Path], Source | None], ...] = (
    idx.prepare,
    folder.prepare,
    pairs.prepare,
    text.prepare,
)
READERS: dict[str, Callable[[Source], Reader]] = {"folder": folder.FolderReader, "idx": idx.IdxReader}


def prepare(path: str, cache: str) -> Source:
    try:
        for preparer in _PREPARERS:
            if source := preparer(Path(path), Path(cache)):
                return source
    except zlib.error as error:
        raise BadInputError(f"--data {path} is a damaged gzip file ({error}). Copy it again.") from error
    except (OSError, EOFError) as error:
        raise BadInputError(f"--data {path} cannot be read: {error}.") from error
    raise BadInputError(
        f"--data {path} is in no known format. Give a folder that has a folder of images for each class, "
        "IDX files such as MNIST's, a text file, or a folder with a text and its translation."
    )
