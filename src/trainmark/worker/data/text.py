"""A text file, as word ids in order of frequency. Each line that holds a word ends in a marker."""

from __future__ import annotations

import array
import codecs
import io
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..protocol import BadInputError, Source
from . import cache
from .idx import open_maybe_gzipped

_LEAST_TOKENS = 16
_END_OF_LINE = "\n"
# Far more than a run trains on, and it bounds the memory that preparing takes.
_MOST_TOKENS = 50_000_000


def _encoding(start: bytes) -> str | None:
    """None for a binary file."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    controls = sum(byte < 32 and byte not in b"\t\n\r\f\x1a\x1b" for byte in start)
    return None if b"\0" in start or controls > len(start) // 100 else "utf-8-sig"


def _tokenise(path: Path, encoding: str) -> Any:
    ids: dict[str, int] = {}
    tokens = array.array("i")
    # Bytes of an older encoding keep their words apart, whatever letters they stand for.
    errors = "replace" if encoding == "utf-16" else "surrogateescape"
    with io.TextIOWrapper(open_maybe_gzipped(path), encoding, errors) as lines:
        for line in lines:
            if words := line.replace("\x1a", " ").split():
                tokens.extend(ids.setdefault(word, len(ids)) for word in (*words, _END_OF_LINE))
            if len(tokens) >= _MOST_TOKENS:
                break
    if len(tokens) < _LEAST_TOKENS:
        raise BadInputError(f"--data {path} has too few words to train on. Give a longer text.")
    by_appearance = np.frombuffer(tokens, np.intc)
    rank = np.argsort(np.argsort(-np.bincount(by_appearance), kind="stable"))
    return rank.astype(np.int32)[by_appearance]


def prepare(path: Path, cache_folder: Path) -> Source | None:
    if not path.is_file():
        return None
    try:
        with open_maybe_gzipped(path) as file:
            encoding = _encoding(file.read(8192))
        if encoding is None:
            return None
        digest = cache.file_digest(path)
        prepared = cache.ensure(
            cache_folder / f"text-{digest[:24]}",
            lambda draft: np.save(draft / "tokens.npy", _tokenise(path, encoding)),
        )
    except zlib.error as error:
        raise BadInputError(f"--data {path} is a damaged gzip file ({error}). Copy it again.") from error
    tokens = np.load(prepared / "tokens.npy", mmap_mode="r")
    return Source("text", "text", str(path), str(prepared), digest, len(tokens), int(tokens.max()) + 1)


def read(source: Source, words: int, shard: tuple[int, int]) -> Any:
    """One rank's stretch of the text. The last of `words` ids stands for all rarer words."""
    tokens = np.load(Path(source.prepared, "tokens.npy"), mmap_mode="r")
    index, count = shard
    mine = np.array_split(tokens, count)[index] if len(tokens) >= count * _LEAST_TOKENS else tokens
    return np.minimum(mine, words - 1).astype(np.int64)
