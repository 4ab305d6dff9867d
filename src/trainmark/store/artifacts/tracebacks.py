"""Finds the user's own line in a log's last traceback, among those of libraries and of trainmark."""

import re
from dataclasses import dataclass

_START = re.compile(r"Traceback \(most recent call last\):|\(most recent call first\):")
_CHAINED = re.compile(r"(?:another exception occurred|cause of the following exception):\s*\S*\s*$")
# PyTorch puts `[rank0]: ` before each line of an uncaught exception. A dump of the stack has no source.
_FRAME = re.compile(
    r'^(?P<indent>(?:\[\w+\]:)? *)File "(?P<file>[^"\n]+)", line (?P<number>\d{1,9}),? in (?P<function>.+)'
    r"(?:\n(?P=indent)  +(?P<source>\S.*))?",
    re.MULTILINE,
)
_NOT_OWN = re.compile(
    r"^<|/(?:site|dist)-packages/|/lib(?:64)?/python3[.\d]*t?/|/torchinductor[^/]*/"
    r"|/code/agent\.py$|/trainmark/(?:api|worker)\b"
)


@dataclass(frozen=True)
class OwnLine:
    """A line of the user's code."""

    file: str
    number: int
    function: str
    source: str | None


def find_own_line(log: str) -> OwnLine | None:
    """Return the innermost of the user's lines in the last traceback, or in the errors that led to it."""
    starts, end = list(_START.finditer(log)), len(log)
    for start in reversed(starts):
        frames = [
            frame for frame in _FRAME.finditer(log, start.end(), end) if not _NOT_OWN.search(frame["file"])
        ]
        is_dump, end = "first" in start[0], start.start()
        if frames:
            frame = frames[0 if is_dump else -1]
            return OwnLine(frame["file"], int(frame["number"]), frame["function"], frame["source"])
        before = log[max(0, end - 200) : end]
        if not (is_dump or before.endswith("Original ") or _CHAINED.search(before)):
            break
    return None
