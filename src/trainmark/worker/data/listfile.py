"""A text file with a line for each image: its path, then a space, tab, comma or semicolon, then its label."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..protocol import BadInputError, Source
from . import folder, pictures, records, text

_SAMPLE_LINES = 50
_AFTER_ENDING = re.compile(rf"(.+\.(?:{'|'.join(pictures.ENDINGS)}))\"?\s*[\s,;]\s*(.+)", re.IGNORECASE)
_BEFORE_LAST_WORD = re.compile(r"(.+?)\"?\s*[\s,;]\s*([^\s,;]+)")
_NUMBER = re.compile(r"(-?\d{1,15})(\.0*)?", re.ASCII)


def _rows(path: Path) -> Iterator[tuple[int, str, str | None]]:
    for number, line in enumerate(text.read_lines(path), 1):
        if (line := line.strip().rstrip(",;")) and not line.startswith("#"):
            parts = _AFTER_ENDING.fullmatch(line) or (
                None if pictures.has_ending(line) else _BEFORE_LAST_WORD.fullmatch(line[:4096])
            )
            name, label = parts.groups() if parts else (line, None)
            name = name.lstrip('"')
            if "\\" in name and not os.path.lexists(path.parent / name):
                name = name.replace("\\", "/")
            yield number, os.path.expanduser(name), label and label.strip('" ')


def _names_an_image(path: Path, name: str) -> bool:
    return pictures.has_ending(name) or (
        os.path.isfile(path.parent / name) and pictures.is_picture(path.parent / name)
    )


def prepare(path: Path, cache_folder: Path) -> Source | None:
    if not path.is_file() or text.encoding_of(path) is None:
        return None
    are_images = [_names_an_image(path, name) for _, name, _ in itertools.islice(_rows(path), _SAMPLE_LINES)]
    has_header = are_images[:1] == [False]
    if not any(are_images) or sum(are_images) < 0.8 * (len(are_images) - has_header):
        return None
    files, words = [], []
    for number, name, label in itertools.islice(_rows(path), has_header, None):
        if not label:
            raise BadInputError(f"--data {path}, line {number}: there is no label. Write `cat/1.jpg 0`.")
        files.append(os.fsencode(name))
        words.append(label)
    names = sorted(set(words))
    numbers = {name: int(found[1]) for name in names if (found := _NUMBER.fullmatch(name))}
    if len(numbers) == len(names):
        records.count_classes(path, min(numbers.values()), max(numbers.values()))
        names = []
    else:
        numbers = dict(zip(names, itertools.count()))
    labels = np.array([numbers[word] for word in words], np.int32)
    return folder.index_files("list", path, files, labels, names, cache_folder)
