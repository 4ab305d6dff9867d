"""Streams a set of images as uint8 batches, decoded ahead of time by a pool of threads."""

from __future__ import annotations

import collections
import itertools
import random
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ..protocol import BadInputError, Source
from . import pictures
from .formats import READERS
from .idx import IdxReader

READ_AHEAD_BATCHES = 3
_MOST_MISSES_IN_A_ROW = 100
_LEAST_IMAGES_PER_TASK = 4
# A set of one size up to this is taken to be cropped and centred already, as MNIST and CIFAR are.
_THUMBNAIL_PIXELS = 64

Batch = tuple[Any, Any]


@dataclass
class Tally:
    read: int = 0
    skipped: int = 0
    unreadable: set[str] = field(default_factory=set)


class Images:
    """An endless, shuffled stream of (pixels, labels): uint8 (batch, side, side, channels), and int64.

    In each pass over the set the ranks get different images.
    """

    def __init__(
        self,
        source: Source,
        *,
        batch: int,
        side: int,
        channels: int,
        shard: tuple[int, int] = (0, 1),
        seed: int = 0,
        threads: int = 1,
    ) -> None:
        self.batch, self.side, self.channels, self.classes = batch, side, channels, source.classes
        self.threads = threads
        self.tally = Tally()
        self._count, self._shard, self._seed = source.items, shard, seed
        self._reader = READERS[source.format](source)
        self._augments = source.side_pixels is None or source.side_pixels > _THUMBNAIL_PIXELS
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Batch]:
        reader, shape = self._reader, (self.side, self.side, self.channels)
        if isinstance(reader, IdxReader) and reader.pixels.shape[1:] == shape and not self._augments:
            return ((reader.pixels[some], reader.labels[some].astype(np.int64)) for some in self.order())
        return _ReadAhead(self)

    def order(self) -> Iterator[Any]:
        """The indices of each batch."""
        index, count = self._shard
        left = np.empty(0, np.int64)
        for epoch in itertools.count():
            shuffled = np.random.default_rng([self._seed, epoch]).permutation(self._count)
            left = np.concatenate([left, np.resize(shuffled, max(self._count, count))[index::count]])
            while len(left) >= self.batch:
                yield left[: self.batch]
                left = left[self.batch :]

    def fill(self, indices: list[int], pixels: Any, labels: Any, key: str) -> None:
        chance = random.Random(f"{self._seed} {self._shard} {key}")
        for slot, index in enumerate(indices):
            picture, labels[slot] = self._read(index, chance)
            if self._augments:
                box = pictures.random_crop(*picture.size, chance)
            else:
                box = pictures.centre_square(*picture.size)
            picture = picture.resize((self.side, self.side), Image.Resampling.BILINEAR, box)
            if self._augments and chance.random() < 0.5:
                picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            pixels[slot] = np.asarray(picture).reshape(pixels.shape[1:])
        with self._lock:
            self.tally.read += len(indices)

    def _read(self, index: int, chance: random.Random) -> tuple[Image.Image, int]:
        """An image that cannot be decoded is named and counted, and another takes its place."""
        for _ in range(_MOST_MISSES_IN_A_ROW):
            try:
                picture, label = self._reader.read(index)
                return pictures.with_channels(picture, self.channels), label
            except pictures.DECODING_ERRORS:
                with self._lock:
                    self.tally.skipped += 1
                    self.tally.unreadable.add(self._reader.name(index))
                index = chance.randrange(self._count)
        raise BadInputError(f"most images cannot be read, such as {min(self.tally.unreadable)}")


class _ReadAhead(Iterator[Batch]):
    def __init__(self, images: Images) -> None:
        self._images = images
        self._order = enumerate(images.order())
        self._pool = ThreadPoolExecutor(images.threads)
        self._queue: collections.deque[tuple[Batch, list[Future[None]]]] = collections.deque()
        for _ in range(READ_AHEAD_BATCHES):
            self._begin_batch()

    def _begin_batch(self) -> None:
        images = self._images
        number, indices = next(self._order)
        pixels = np.empty((images.batch, images.side, images.side, images.channels), np.uint8)
        labels = np.empty(images.batch, np.int64)
        each = max(_LEAST_IMAGES_PER_TASK, -(-images.batch // images.threads))
        pieces = [slice(start, start + each) for start in range(0, images.batch, each)]
        tasks = [
            self._pool.submit(images.fill, indices[s].tolist(), pixels[s], labels[s], f"{number} {s.start}")
            for s in pieces
        ]
        self._queue.append(((pixels, labels), tasks))

    def __next__(self) -> Batch:
        batch, tasks = self._queue.popleft()
        self._begin_batch()
        for task in tasks:
            task.result()
        return batch

    def settle(self) -> None:
        wait([task for _, tasks in self._queue for task in tasks])
