"""The options for output that every command shares, and the exit codes."""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from trainmark.errors import UserError, suggest
from trainmark.present.html.requirements import require_packages
from trainmark.store import atomic_io

NOT_OK, BAD_INPUT, STOPPED = 1, 2, 3
_FORMATS = ("text", "json", "csv", "md", "html")


def _check_format(name: str) -> str:
    word = name.strip().lower().replace("markdown", "md")
    if word not in _FORMATS:
        raise UserError(f"--format: unknown value '{name}'.{suggest(word, _FORMATS)}")
    if word == "html":  # now, and not when a run has ended
        require_packages()
    return word


Format = Annotated[
    str, typer.Option("--format", metavar="|".join(_FORMATS), callback=_check_format, help="Output format.")
]
Full = Annotated[bool, typer.Option("--full", help="Show every section of the report as text.")]
Output = Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, not to standard output.")]


def _shows_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def deliver(text: str | Iterable[str], output: Path | None = None) -> None:
    """Write a command's result to the file `output`, or to standard output if that is None.

    A result in pieces must give all of them again each time that it is iterated.
    """
    from trainmark.present.document import Text

    if output is None and isinstance(text, Text) and _shows_colour():
        text = text.coloured()
    pieces = [text] if isinstance(text, str) else text
    if output is None:
        is_page = isinstance(text, str) and text.startswith("<!doctype html>")  # which says that it is UTF-8
        encoding = "utf-8" if is_page else sys.stdout.encoding or "utf-8"
        try:
            sys.stdout.buffer.writelines(piece.encode(encoding, "backslashreplace") for piece in pieces)
            sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at its exit
            if not isinstance(error, BrokenPipeError):  # as after `| head`
                raise UserError(f"Standard output cannot be written: {error.strerror}.") from error
        return
    try:
        _write(output.expanduser().absolute(), pieces)
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error.strerror}. Choose another path.") from error


def _write(path: Path, pieces: Iterable[str]) -> None:
    """Write a file, atomically where that is possible, because half a table could pass for a whole one."""
    target = Path(os.path.realpath(path))

    def content() -> Iterator[bytes]:
        return (piece.encode("utf-8", "backslashreplace") for piece in pieces)

    is_stream = re.match(r"/dev/(std|fd/)|/proc/", str(path))
    if not is_stream and not os.path.lexists(target):
        atomic_io.write_whole(target, content())
        return
    if not is_stream and target.is_file() and os.access(target, os.W_OK):
        try:
            atomic_io.write_whole(target, content(), mode=stat.S_IMODE(target.stat().st_mode))
            return
        except OSError as error:  # its folder may not be writable, or the file mounted into a container
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EROFS):
                raise
    with path.open("wb") as file:
        file.writelines(content())
