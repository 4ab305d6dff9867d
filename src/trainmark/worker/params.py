"""The values of `--param`: how a case spells them, and how a workload reads them. It needs no library."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .protocol import BadInputError

EVIDENCE_KEY = "params_read"  # in a measurement's details
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def join_params(values: Mapping[str, str]) -> str:
    """Return a case's params as one text, such as `depth=2,width=64`. No name or value has a comma."""
    return ",".join(f"{name}={values[name]}" for name in sorted(values))


def split_params(text: str) -> dict[str, str]:
    """Return the values by name, from the text that `join_params` made."""
    pairs = (pair.partition("=") for pair in text.split(",") if pair)
    return {name: value for name, _, value in pairs}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _switch(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise ValueError(text)
    return text.lower() in _TRUE


# A bool is also an int, so it comes first.
_TYPES: tuple[tuple[Any, Any, str], ...] = (
    (bool, _switch, "true or false"),
    (int, int, "a whole number"),
    (float, _finite, "a finite number"),
    ((str, type(None)), str, "a text"),
)


def convert(name: str, text: str | None, default: Any) -> Any:
    """Return a param's value in the type of its default, or the default if it was given no value."""
    for kind, parse, wanted in _TYPES:
        if isinstance(default, kind):
            try:
                return default if text is None else parse(text)
            except ValueError:
                raise BadInputError(
                    f"The param {name} must be {wanted} like its default, {default!r}, and '{text}' is not. "
                    "Change the value, or the type of the default."
                ) from None
    raise BadInputError(
        f"The default of the param {name} is of the type {type(default).__name__}. Give a bool, an int, "
        "a float, a str or None, and look up other objects by that value."
    )


class Params:
    """The params of one trial. It records those that were read, as evidence that they had an effect."""

    def __init__(self, text: str) -> None:
        self._given = split_params(text)
        self._read: dict[str, Any] = {}

    def read(self, name: str, default: Any) -> Any:
        """Return the value that was given, in the type of the default, or else the default."""
        self._read[name] = value = convert(name, self._given.get(name), default)
        return value

    @property
    def evidence(self) -> dict[str, Any]:
        """What to add to a measurement's details."""
        return {EVIDENCE_KEY: self._read} if self._read else {}
