"""Turns Python values into the options that the commands take, and flags in their errors into keywords."""

import contextlib
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from trainmark.errors import UserError

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Values: TypeAlias = T | Iterable[T]

# A command in backticks, which keeps its flags, or a flag with the word after it if that is clearly a value.
_FLAG = re.compile(
    r"`[^`]*`|(?<![^\s(])--(?P<name>[a-z]+(?:-[a-z]+)*)(?![\w/=-])"
    r"(?: (?:(?P<bare>\d+|[A-Z]+)|(?P<word>max|off|local|ssh|torch|ddp|fsdp))(?=[.,;:]?(?:\s|$)))?"
)


def _converted(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _converted(name, item) for key, item in value.items()}
    if isinstance(value, Set):
        raise UserError(f"`{name}`: a set has no order, and the order of values matters. Give a list.")
    if hasattr(value, "tolist") and not isinstance(value, type):  # an array or a scalar of NumPy or PyTorch
        return _converted(name, value.tolist())
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_converted(name, item) for item in value]
    return value


def as_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that are not None, with paths as text and with ranges and arrays as lists.

    An empty list is refused, because a filter that matched nothing must not silently give the default.
    """
    options = {name: _converted(name, value) for name, value in keywords.items() if value is not None}
    for name, value in options.items():
        if value == [] and name != "skip":
            raise UserError(f"`{name}` is empty. Give at least one value, or leave it out for the default.")
    return options


def as_path(name: str, value: object) -> Path:
    """Return an argument as a path, with a leading `~` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise UserError(f"`{name}`: a path is needed, not {reprlib.repr(value)}.")
    return Path(os.path.expanduser(text)).absolute() if text.startswith("~") else Path(text)


def optional_path(name: str, value: object) -> Path | None:
    return None if value is None else as_path(name, value)


def require_switches(**switches: object) -> None:
    """Raise UserError unless each value is True or False. The text "no" would count as true."""
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise UserError(f"`{name}`: True or False is needed, not {reprlib.repr(value)}.")


def with_keywords(message: str, keywords: Collection[str]) -> str:
    """Rewrite each flag that has one of these keywords, so that `--ranks 2` becomes `ranks=2`."""

    def rewritten(match: re.Match[str]) -> str:
        name = (match["name"] or "").replace("-", "_")
        if name not in keywords:
            return match[0]
        value = match["bare"] or (match["word"] and f'"{match["word"]}"')
        return f"`{name}={value}`" if value else f"`{name}`"

    return _FLAG.sub(rewritten, message)


@contextlib.contextmanager
def naming_keywords(keywords: Collection[str]) -> Iterator[None]:
    """Make a UserError name these keywords instead of their flags, and hide the errors that led to it."""
    try:
        yield
    except UserError as error:
        error.args = (with_keywords(str(error), keywords),)
        raise error.with_traceback(None) from None
