"""What a format of images gives a loader."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..protocol import Source
from . import pagecache


class Reader:
    """Random access to a prepared set of images, from any thread. It takes no lock on any file."""

    def __init__(self, source: Source, cold: bool = False) -> None:
        self.source, self.cold = source, cold
        self.prepared = Path(source.prepared)
        self.files: list[str] = []  # that hold many records each
        self.mean_raw_bytes: float | None = None  # where pixels are not stored as plain bytes

    def read(self, index: int) -> tuple[Any, int]:
        """An image file's bytes, or pixels as uint8 (height, width, 1 or RGB); and the label."""
        raise NotImplementedError

    def stored_bytes(self, record: Any) -> float:
        """What had to be read for it."""
        if not isinstance(record, np.ndarray):
            return len(record)
        return record.nbytes if self.mean_raw_bytes is None else self.mean_raw_bytes

    def name(self, index: int) -> str:
        return f"{self.source.path}[{index}]"

    def evict(self) -> None:
        for path in self.files:
            pagecache.evict(path)
